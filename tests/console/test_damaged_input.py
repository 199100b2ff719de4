"""Input that tests/benchmarks/fuzz.py found to do harm."""

import json

from spanbrake.console.otlp_json import parse_request

IDS = {"traceId": "ab" * 16, "spanId": "cd" * 8}


def request_of(span):
    return json.dumps({"resourceSpans": [{"scopeSpans": [{"spans": [IDS | span]}]}]})


def only_span(text):
    (span,) = parse_request(text).resource_spans[0].scope_spans[0].spans
    return span


def test_text_that_was_cut_in_the_middle_of_an_emoji_does_not_cost_the_request():
    value = {"stringValue": "😀 then \ud83d"}
    span = only_span(request_of({"attributes": [{"key": "result", "value": value}]}))
    assert span.attributes[0].value.string_value == "😀 then \ufffd"


def test_an_unknown_field_is_ignored_even_if_its_name_is_no_valid_text():
    assert only_span(request_of({"\ud800": 1, "name": "chat"})).name == "chat"
