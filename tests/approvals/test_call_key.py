import subprocess
import sys
import threading

from hypothesis import given
from hypothesis import strategies as st
from pydantic import SecretStr

from spanbrake.approvals.exact import call_key
from support.tools import clean_env

values = st.recursive(
    st.none() | st.integers(0, 2) | st.text("1',:", max_size=3) | st.binary(max_size=1),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from([1, "1"]), inner),
    max_leaves=4,
)


@given(values, values)
def test_keys_are_equal_exactly_when_the_arguments_are(one, other):
    assert (call_key(one) == call_key(other)) == (one == other)


def test_hidden_values_count_and_what_cannot_be_compared_matches_nothing():
    assert call_key(SecretStr("ann")) == call_key(SecretStr("ann")) != call_key(SecretStr("eve"))
    lock = threading.Lock()
    assert call_key(lock) != call_key(lock)


def test_a_key_is_the_same_in_another_process():
    code = """
import datetime, decimal, pydantic
from spanbrake.approvals.exact import call_key
class Order(pydantic.BaseModel):
    tags: set[str]
    total: decimal.Decimal
    due: datetime.date
print(call_key(Order(tags=set("abcdef"), total="1.10", due="2027-01-01")))
"""
    command = [sys.executable, "-c", code]
    first, second = (
        subprocess.check_output(command, env=clean_env(PYTHONHASHSEED=seed)) for seed in (1, 2)
    )
    assert first == second
