import subprocess
import sys
import tracemalloc
from datetime import UTC, datetime
from decimal import Decimal

import genai_prices
import pytest
from genai_prices.data_snapshot import get_snapshot
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from pytest import approx  # noqa: PT013

from spanbrake.tracing.prices import Price, Prices
from spanbrake.tracing.usage import Usage, usage_attributes, usage_from_anthropic
from support.tools import clean_env

SONNET = "claude-sonnet-4-6"  # USD per million: 3 in, 15 out, 0.3 read, 3.75 and 6 written
HAIKU = "claude-haiku-4-5"  # 1 in, 5 out
MILLION = 1_000_000
PRICES = Prices()
LISTED = [(provider, model) for provider in get_snapshot().providers for model in provider.models]


def total(model=SONNET, provider="anthropic", prices=PRICES, message=None, **raw):
    cost = prices.cost(provider, model, usage_from_anthropic(raw, message or {}))
    return cost and cost.total


def attributes_of(model=SONNET, **raw):
    usage = usage_from_anthropic(raw)
    return usage_attributes(usage, PRICES.cost("anthropic", model, usage))


def entry(kind, input_tokens, output_tokens, **more):
    return {"type": kind, "input_tokens": input_tokens, "output_tokens": output_tokens, **more}


def test_input_includes_the_cache_and_each_part_is_priced_once():
    assert attributes_of(
        input_tokens=5, cache_read_input_tokens=100, cache_creation_input_tokens=20, output_tokens=2
    ) == approx(
        {
            "gen_ai.usage.input_tokens": 125,
            "gen_ai.usage.output_tokens": 2,
            "gen_ai.usage.cache_read.input_tokens": 100,
            "gen_ai.usage.cache_write.input_tokens": 20,
            "spanbrake.cache.hit_ratio": 0.8,
            "gen_ai.usage.cost": 150e-6,
            "spanbrake.cost.input": 15e-6,
            "spanbrake.cost.cache_read": 30e-6,
            "spanbrake.cost.cache_write": 75e-6,
            "spanbrake.cost.output": 30e-6,
        }
    )


def test_null_fields_count_as_nothing():
    nulls = "input_tokens cache_creation cache_read_input_tokens iterations server_tool_use speed"
    assert usage_from_anthropic({**dict.fromkeys(nulls.split()), "output_tokens": 27}) == Usage(
        output=27
    )


def test_each_cache_lifetime_has_its_rate_and_searches_add_their_fee():
    found = attributes_of(
        cache_creation_input_tokens=3000,
        cache_creation={"ephemeral_5m_input_tokens": 1000, "ephemeral_1h_input_tokens": 2000},
        server_tool_use={"web_search_requests": 2, "web_fetch_requests": 5},
        output_tokens=1000,
        output_tokens_details={"thinking_tokens": 400},
    )
    assert found["spanbrake.cost.cache_write"] == approx(0.00375 + 0.012)
    assert found["spanbrake.cost.fees"] == approx(0.02)
    assert found["gen_ai.usage.cost"] == approx(0.01575 + 0.02 + 0.015)
    assert found["anthropic.usage.cache_creation.ephemeral_1h_input_tokens"] == 2000
    assert found["gen_ai.usage.reasoning.output_tokens"] == 400
    assert found["spanbrake.usage.web_searches"] == 2


def test_long_context_reprices_the_whole_call_and_counts_cached_tokens():
    call = {"model": "claude-sonnet-4-5", "cache_read_input_tokens": 199_000, "output_tokens": 1000}
    assert total(**call, input_tokens=1000) == approx(0.003 + 0.0597 + 0.015)
    assert total(**call, input_tokens=1001) == approx(0.006006 + 0.1194 + 0.0225)


@pytest.mark.parametrize(
    ("model", "fields", "factor"),
    [
        (SONNET, {"service_tier": "batch"}, 0.5),
        ("claude-opus-4-1", {"service_tier": "batch"}, 0.5),  # listed without a batch price
        (SONNET, {"inference_geo": "us"}, 1.1),
        (SONNET, {"inference_geo": "us", "service_tier": "batch"}, 0.55),
        (SONNET, {"inference_geo": "global", "service_tier": "priority", "speed": "standard"}, 1),
        (HAIKU, {"inference_geo": "us"}, 1),  # older than the premium
        ("claude-opus-5-6", {"speed": "fast"}, 2),
        ("claude-opus-5-6", {"speed": "fast", "inference_geo": "us"}, 2.2),
    ],
)
def test_batch_region_and_speed_scale_tokens_but_not_fees(model, fields, factor):
    tokens = {"input_tokens": 900, "output_tokens": 70, "cache_read_input_tokens": 5000}
    search = {"web_search_requests": 1}
    expected = total(model, **tokens) * factor + 0.01
    assert total(model, **tokens, **fields, server_tool_use=search) == approx(expected)


@pytest.mark.parametrize(
    ("model", "region", "usd"),
    [(HAIKU, "global", 1), (HAIKU, "us-east5", 1.1), ("claude-sonnet-4@20250514", "us-east5", 3)],
)
def test_regional_vertex_endpoints_charge_more_for_newer_models(model, region, usd):
    assert PRICES.cost("gcp.vertex_ai", model, Usage(MILLION, region=region)).total == approx(usd)


def test_compaction_and_advisors_are_added_to_the_top_level():
    found = attributes_of(
        input_tokens=3000,
        output_tokens=300,
        server_tool_use={"web_search_requests": 1},
        iterations=[
            entry("message", 1000, 100),
            entry("advisor_message", 500, 50, model=HAIKU),
            entry("message", 2000, 200),
            entry("compaction", 10_000, 1000),
        ],
    )
    assert found["gen_ai.usage.input_tokens"] == 13_500
    assert found["gen_ai.usage.output_tokens"] == 1350
    assert found["spanbrake.usage.context_tokens"] == 2000
    assert found["gen_ai.usage.cost"] == approx(0.039 + 0.0195 + 0.00075 + 0.01)


def test_the_top_level_still_counts_when_only_a_compaction_is_listed():
    assert total(input_tokens=1000, iterations=[entry("compaction", 2000, 0)]) == approx(0.009)


def test_each_iteration_has_its_own_long_context_tier():
    passes = [entry("message", 150_000, 0), entry("message", 250_000, 0)]
    assert total("claude-sonnet-4-5", input_tokens=400_000, iterations=passes) == approx(0.45 + 1.5)


def test_iterations_keep_the_calls_tier_region_and_cache_lifetimes():
    call = {
        "cache_creation_input_tokens": 1000,
        "cache_creation": {"ephemeral_1h_input_tokens": 1000},
        "service_tier": "batch",
        "inference_geo": "us",
    }
    listed = [entry("message", 0, 0, cache_creation_input_tokens=1000)]
    assert total(**call, iterations=listed) == approx(0.006 * 0.55)


@pytest.mark.parametrize(
    ("category", "output", "declined_usd"), [("bio", 0, 1), ("cyber", 0, 0), ("cyber", 200, 1.001)]
)
def test_a_declined_try_is_priced_at_its_own_model_unless_it_was_free(
    category, output, declined_usd
):
    declined = entry("message", MILLION, output, model=HAIKU)
    hop = {"type": "fallback", "from": {"model": HAIKU}, "trigger": {"category": category}}
    tries = [declined, entry("fallback_message", 1000, 0, model=SONNET)]
    found = total(message={"content": [hop]}, input_tokens=1000, iterations=tries)
    assert found == approx(declined_usd + 0.003)

    refusal = {"stop_reason": "refusal", "stop_details": {"category": category}}
    alone = {"message": refusal, "input_tokens": MILLION, "output_tokens": output}
    assert total(HAIKU, **alone) == approx(declined_usd)
    assert total(HAIKU, **alone, iterations=[declined]) == approx(declined_usd)


@pytest.mark.parametrize(
    ("provider", "model", "usd"),
    [
        ("anthropic", "claude-haiku-4-5-20251001", 1),
        ("anthropic", "claude-sonnet-4-20250514", 3),
        ("anthropic", "claude-3-5-haiku-latest", 0.8),
        ("Anthropic", " Claude-Opus-5-6[1m]", 4),
        ("aws.bedrock", "global.anthropic.claude-haiku-4-5-20251001-v1:0", 1),
        ("aws.bedrock", "us.anthropic.claude-haiku-4-5-20251001-v1:0", 1.1),
        ("aws.bedrock", "anthropic.claude-haiku-4-5", 1.1),
        ("aws.bedrock", "anthropic.claude-3-haiku-20240307-v1:0:200k", 0.25),
        (
            "aws.bedrock",
            "arn:aws:bedrock:eu-west-1:1:inference-profile/eu.anthropic.claude-opus-5",
            5.5,
        ),
        ("anthropic", "us.anthropic.claude-sonnet-4-6", 3.3),
        ("gcp.vertex_ai", "claude-haiku-4-5@20251001", 1),
        ("gcp.vertex_ai", "claude-3-5-sonnet-v2@20241022", 3),
        ("gcp.vertex_ai", "projects/p/locations/l/publishers/anthropic/models/claude-opus-5", 5),
        ("gcp.gen_ai", "models/gemini-2.5-flash", 0.3),
        ("openai", "gpt-4o-2024-08-06", 2.5),
        ("openai", "gpt-5-codex", 1.25),
        ("azure.ai.openai", "gpt-4o-mini", 0.15),
        (None, "gpt-4o", 2.5),
        (None, "anthropic/claude-haiku-4-5", 1),
        ("some-gateway", HAIKU, 1),
    ],
)
def test_known_forms_of_a_name_resolve(provider, model, usd):
    assert PRICES.knows(provider, model)
    assert total(model, provider, input_tokens=1000) == approx(usd / 1000)


@pytest.mark.parametrize(
    ("provider", "model"),
    [
        ("anthropic", "claude-unheard-of"),
        ("anthropic", "claude-haiku-4-5-foo"),
        ("anthropic", "claude-haiku-4-5-1"),
        ("anthropic", "claude-haiku-4-5-turbo-20251001"),
        ("anthropic", "claude-opus-4-10"),
        ("anthropic", "claude-opus-4-10-20280101"),
        ("anthropic", ""),
        ("anthropic", HAIKU + "-20251001" * 100_000),
        ("aws.bedrock", "us.anthropic.claude-sonnet-4-6-foo-v1:0"),
        ("aws.bedrock", "arn:aws:bedrock:us-east-1:1:application-inference-profile/a1b2"),
        ("aws.bedrock", "anthropic.claude-haiku-4"),
        ("gcp.vertex_ai", "claude-sonnet-4-6-foo@20260101"),
        ("ollama", "gpt-4o"),
        ("openai", "whisper-1"),
    ],
    ids=lambda value: value[:40],
)
def test_other_names_have_no_price(provider, model):
    assert not PRICES.knows(provider, model)


def test_an_unknown_model_is_marked_unpriced_and_keeps_its_tokens():
    assert attributes_of("claude-unheard-of", input_tokens=7) == {
        "gen_ai.usage.input_tokens": 7,
        "gen_ai.usage.output_tokens": 0,
        "spanbrake.cost.unpriced": True,
    }
    assert total(iterations=[entry("advisor_message", 1, 1, model="claude-unheard-of")]) is None


def test_a_users_price_wins_and_covers_dated_versions():
    prices = Prices({"In-House": Price(2, Decimal(8), cache_read=0), SONNET: Price(1, 1, 0.5, 2)})
    call = {"prices": prices, "input_tokens": MILLION, "cache_read_input_tokens": MILLION}
    assert total("in-house-20270101", None, **call, output_tokens=MILLION) == approx(10)
    assert total(SONNET, **call, service_tier="batch") == approx(0.75)
    hour = {"ephemeral_1h_input_tokens": MILLION}
    assert total(SONNET, prices=prices, cache_creation=hour) == approx(2)
    assert total("in-house-large", **call) is None


@pytest.mark.parametrize("bad", [-1, float("nan"), float("inf"), "3", True, None])
def test_a_bad_price_is_refused(bad):
    with pytest.raises((TypeError, ValueError), match=r"Price\.output"):
        Price(1, bad)


def test_prices_must_be_price_objects():
    with pytest.raises(TypeError, match="in-house"):
        Prices({"in-house": (1, 2)})


@settings(max_examples=400)
@given(
    listed=st.sampled_from(LISTED) | st.sampled_from([p for p in LISTED if "claude" in p[1].id]),
    counts=st.lists(st.integers(0, 120_000), min_size=6, max_size=6),
    speed=st.sampled_from([None, "fast"]),
    at=st.integers(1_700_000_000, 1_850_000_000),
)
def test_cost_agrees_with_genai_prices(listed, counts, speed, at):
    provider, model = listed
    fresh, read, short, hour, text, thought = counts
    usage = Usage(fresh + read + short + hour, text + thought, read, short + hour, hour, thought)
    usage.speed = speed
    name = model.id.replace("regional.", "us.")
    cost = PRICES.cost(provider.id, name, usage, at)
    assume(cost and provider.find_model(name) is model)
    theirs = genai_prices.calc_price(
        genai_prices.Usage(
            input_tokens=usage.input,
            output_tokens=usage.output,
            cache_read_tokens=read,
            cache_write_tokens=short + hour,
            cache_write_1h_tokens=hour,
            output_reasoning_tokens=thought,
        ),
        name,
        provider_id=provider.id,
        genai_request_timestamp=datetime.fromtimestamp(at, UTC),
        price_context=speed and {"speed": speed},
    )
    assert cost.total == approx(float(theirs.total_price))
    parts = cost.input + cost.cache_read + cost.cache_write + cost.output + cost.fees
    assert parts == approx(cost.total)


def test_every_listed_model_with_token_prices_is_known_by_its_id():
    now = datetime.now(UTC)
    unknown = [
        (provider.id, model.id)
        for provider, model in LISTED
        if provider.find_model(model.id) is model
        and model.get_prices(now).input_mtok is not None
        and not PRICES.knows(provider.id, model.id)
    ]
    assert unknown == []


def test_memory_levels_off_however_many_names_are_asked():
    prices = Prices()

    def ask(numbers):
        assert not any(prices.knows(f"provider-{n}", f"model-{n}") for n in numbers)
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        first = ask(range(2000))
        assert ask(range(2000, 5000)) - first < 100_000
    finally:
        tracemalloc.stop()


def test_the_price_list_loads_on_first_use_and_without_the_network():
    program = """
import sys
sys.addaudithook(lambda event, _: event.startswith("socket.") and print(event))
from spanbrake.tracing.prices import Price, Prices
prices = Prices({"mine": Price(1, 2)})
print(prices.knows(None, "mine"), "genai_prices" in sys.modules, prices.knows(None, "gpt-4o"))
"""
    output = subprocess.check_output([sys.executable, "-c", program], env=clean_env(), text=True)
    assert output == "True False True\n"
