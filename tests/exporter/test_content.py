import dataclasses
import datetime
import decimal
import enum
import json
import random
import uuid
from base64 import b64encode, encodebytes

import anthropic
import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st

from spanbrake_exporter.content import Scrubbed, Scrubber, to_text

scrubber = Scrubber()
RANDOM = "q7Zp3Kd9Xw2Lm5Rt8Vb1Nc4Hs6Jf0GyAeUo2"
PNG = b"\x89PNG\r\n\x1a\n" + random.Random(1).randbytes(5_000_000)

SECRETS = [
    *(
        prefix + RANDOM
        for prefix in ("sk-ant-api03-", "sk-proj-", "sk-", "sk_live_", "ghp_", "hf_")
    ),
    *(prefix + RANDOM for prefix in ("github_pat_", "glpat-", "xoxb-1-", "AIza", "ya29.", "npm_")),
    "sk-lf-" + str(uuid.UUID(int=7)),
    "AKIA" + RANDOM[:16].upper(),
    f"eyJhbGciOiJIUzI1NiJ9.eyJzdWIiOiIxIn0.{RANDOM}",
    f"-----BEGIN RSA PRIVATE KEY-----\n{RANDOM}\n-----END RSA PRIVATE KEY-----",
    "ada.l+tag@mail.example.co.uk",
    "4111 1111 1111 1111",
    "378282246310005",
    "123-45-6789",
    "(415) 555-2671",
    "+44 20 7946 0958",
    "GB82 WEST 1234 5698 7654 32",
    "DE89370400440532013000",
]


@pytest.mark.parametrize("secret", SECRETS)
@pytest.mark.parametrize("around", ["{}", "use {} now", "ключ:{}。", '"a\\n{}"', "x={}&y=1"])
def test_credentials_and_personal_data_are_removed(secret, around):
    before, after = around.split("{}")
    for text in (
        scrubber.text(before + secret + after),
        json.loads(scrubber.json(before + secret + after)),
    ):
        assert text.startswith(before + "[")
        assert text.endswith("]" + after)
        assert text[len(before) + 1 : len(text) - len(after) - 1].isalpha()


@pytest.mark.parametrize(
    "text",
    [
        "password=hunter2",
        "export DB_PASSWORD='a hunter2 b'",
        '{"client_secret": "hunter2"}',
        '{\\"apiKey\\": \\"hunter2\\"}',
        "aws_secret_access_key = hunter2",
        "Authorization: Basic hunter2",
        "curl -H 'X-Api-Key: hunter2'",
        "Cookie: theme=dark; sid=hunter2",
        "mysql --password hunter2",
        "postgres://app:hunter2@db:5432/shop",
        "Server=db;Uid=sa;Pwd=hunter2;",
        "my password is hunter2",
        "API key: hunter2",
        "<password>hunter2</password>",
        "GITHUB_TOKEN=hunter2hunter2",
    ],
)
def test_a_value_that_its_name_gives_away_is_removed(text):
    assert "hunter2" not in scrubber.text(text)


@pytest.mark.parametrize(
    "text",
    [
        "The token limit is 4096; the session ended, and auth: failed.",
        "max_tokens=1024 input_tokens: 125 session_id=9f1c2e7a-5b1d-4c57-9f0e-0a1b2c3d4e5f",
        "The password is wrong. Ask the author for the secret recipe.",
        "def login(user, password: str, token=None): key = cache_key(user)",
        "password = getpass()",
        "commit 9fceb02d0ae598e95dc970b74767f19372d61af8 at 1799091347147 on 2027-01-04 19:35:49",
        "order 4111111111111112, 192.168.100.200, v1.22.333, pi 3.14159265358979323",
        "task-scheduler-configuration-file risk-assessment-for-the-year-2027",
        "@decorator, logo@2x.png, lodash@4.17.21",
        "the bearer certificate; PWD=/home/ada/project-1",
        "x" * 5000,
        "こんにちは, привет",
    ],
)
def test_ordinary_text_is_left_intact(text):
    assert scrubber.text(text) == text
    assert json.loads(scrubber.json([text])) == [text]


def test_fields_are_judged_by_their_names():
    secret = {"password": 1234, "X-Api-Key": "a", "credentials": {"user": "a"}, "token": RANDOM}
    harmless = {
        "max_tokens": 5,
        "token": "ETH",
        "session": RANDOM,
        "author": "Ada",
        "next_page_token": RANDOM,
        "has_password": True,
        "properties": {"password": {"type": "string"}},
        "required": ["password", "username"],
    }
    assert json.loads(scrubber.json(secret)) == dict.fromkeys(secret, "[redacted]")
    assert json.loads(scrubber.json(harmless)) == harmless
    assert "abc" not in scrubber.json([("Authorization", "Bearer abc")])


def test_a_client_object_gives_nothing_away():
    client = anthropic.Anthropic(api_key="hunter2", base_url="http://127.0.0.1:1")
    assert "hunter2" not in scrubber.json({"client": client, "headers": client.default_headers})


def test_media_becomes_type_and_size():
    encoded, described = b64encode(PNG).decode(), f"[image/png, {len(PNG)} bytes]"
    block = {"type": "base64", "media_type": "image/png", "data": encoded}
    assert json.loads(scrubber.json(block)) == block | {"data": described}
    assert scrubber.text(f"see data:image/png;base64,{encoded} here") == f"see {described} here"
    assert json.loads(scrubber.json([encoded, PNG])) == [described, f"[bytes, {len(PNG)} bytes]"]
    assert scrubber.text(encodebytes(PNG[:1000]).decode()) == "[image/png, 1000 bytes]\n"


def test_any_python_value_becomes_readable_json():
    class Colour(enum.Enum):
        RED = "red"

    class Model(pydantic.BaseModel):
        when: datetime.date
        hidden: pydantic.SecretStr

    @dataclasses.dataclass
    class Point:
        x: float

    class Broken:
        def __repr__(self):
            raise RuntimeError

    numbers = (n for n in range(3))
    circle = {"id": uuid.UUID(int=1)}
    circle["self"] = circle
    value = [
        Model(when="2027-01-04", hidden="a"),
        Point(float("nan")),
        {1: Colour.RED, None: {decimal.Decimal("1.10")}},
        (2**70, Broken(), "bad \ud800"),
        circle,
    ]
    assert (
        json.loads(scrubber.json(value))
        == json.loads(to_text(value))
        == [
            {"when": "2027-01-04", "hidden": "**********"},
            {"x": "nan"},
            {"1": "red", "None": ["1.10"]},
            [str(2**70), "[unreadable Broken]", "bad \ufffd"],
            {"id": str(uuid.UUID(int=1)), "self": "[circular]"},
        ]
    )
    assert "generator" in scrubber.json(numbers)
    assert list(numbers) == [0, 1, 2]


def test_an_endless_value_is_bounded():
    doubled, deep = [], []
    for _ in range(100):
        doubled = [doubled, doubled]
    for _ in range(100_000):
        deep = [deep]
    for value in (doubled, deep, ["word " * 10**6] * 10**5):
        assert "shortened" in scrubber.json(value)


def test_shortened_messages_keep_their_shape_and_both_ends():
    messages = [{"role": "user", "content": f"{n} " + "слово " * 500} for n in range(300)]
    text = scrubber.json(messages, 4000)
    kept = json.loads(text)
    assert 3000 < len(text) <= 4000
    assert all(isinstance(message, dict) for message in kept)
    assert kept[0]["content"].startswith("0 слово")
    assert kept[-1]["content"].startswith("299 слово")
    assert "shortened" in kept[0]["content"]


def test_text_for_the_model_is_whole():
    value = {"password": "hunter2", "rows": list(range(50_000))}
    assert json.loads(to_text(value)) == value


def test_a_failing_scrubber_withholds_the_content(caplog):
    def broken(text):
        raise ValueError(text)

    careful = Scrubber([broken])
    assert "marmalade" not in careful.text("marmalade") + careful.json(["marmalade"]) + caplog.text
    assert "withheld" in json.loads(careful.json(["marmalade"]))


anything = st.recursive(
    st.none() | st.floats() | st.integers() | st.binary() | st.text(st.characters(), max_size=300),
    lambda inner: (
        st.lists(inner) | st.dictionaries(st.text(st.characters()) | st.integers(), inner)
    ),
)


@given(anything, st.integers(20, 2000))
def test_the_result_is_always_valid_json_within_the_limit(value, limit):
    text = scrubber.json(value, limit)
    assert isinstance(text, Scrubbed)
    assert len(text) <= limit
    json.loads(text.encode(), parse_constant=pytest.fail)


@given(st.sampled_from(SECRETS), st.integers(0, 200), st.integers(1, 300))
def test_a_cut_never_shows_part_of_a_secret(secret, lead, limit):
    text = "_ " * lead + secret + " _" * 5000
    for kept in (scrubber.text(text, limit), scrubber.json([text], limit)):
        assert secret[:4] not in kept.partition("…")[0]


_TELLING = ["password", "token", "type", "data", "image", "a@example.com", "Bearer a1b2c3d4e5", "x"]
_WORDS = st.sampled_from(_TELLING) | st.text(max_size=5)
_VALUES = st.recursive(
    _WORDS | st.none() | st.integers() | st.floats(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(_WORDS, inner, max_size=3),
    max_leaves=8,
)


@given(_VALUES, _VALUES)
def test_values_scrubbed_together_come_out_as_they_do_alone(first, second):
    together = scrubber.json_each({"a": first, "b": second}, 200)
    assert together == {"a": scrubber.json(first, 200), "b": scrubber.json(second, 200)}


@given(_VALUES)
def test_a_scrubber_that_changes_nothing_makes_no_difference(value):
    # With one, every value takes the thorough path.
    assert Scrubber().json(value) == Scrubber([lambda text: text]).json(value)
