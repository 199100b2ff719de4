from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import Event, ReadableSpan
from opentelemetry.sdk.util.instrumentation import InstrumentationScope

from spanbrake_exporter import Otlp

# No word of this alphabet names a secret or content, so the privacy rules have nothing to do.
text = st.text('xyz .é日\0"😀', max_size=8)
keys = text.filter(bool)
scalars = st.one_of(
    st.none(),
    st.booleans(),
    st.integers(-(2**63), 2**63 - 1),
    st.floats(),
    text,
    st.binary(max_size=8),
)
values = st.recursive(
    scalars,
    lambda inner: st.lists(inner, max_size=3).map(tuple) | st.dictionaries(keys, inner, max_size=3),
    max_leaves=5,
)
attributes = st.dictionaries(keys, values, max_size=4)
times = st.integers(1, 2**63)
contexts = st.builds(
    trace.SpanContext,
    st.integers(1, 2**128 - 1),
    st.integers(1, 2**64 - 1),
    st.booleans(),
    st.just(trace.TraceFlags(1)),
    st.sampled_from([trace.TraceState(), trace.TraceState([("a", "1"), ("b", "2")])]),
)
spans = st.builds(
    ReadableSpan,
    name=text,
    context=contexts,
    parent=st.none() | contexts,
    resource=st.builds(Resource, st.dictionaries(keys, text, max_size=2), text),
    attributes=attributes,
    events=st.lists(st.builds(Event, text, attributes, times), max_size=2),
    links=st.lists(st.builds(trace.Link, contexts, attributes), max_size=2),
    kind=st.sampled_from(trace.SpanKind),
    status=st.builds(trace.Status, st.sampled_from(trace.StatusCode))
    | st.builds(trace.Status, st.just(trace.StatusCode.ERROR), text),
    start_time=times,
    end_time=times,
    instrumentation_scope=st.builds(InstrumentationScope, text, st.none() | text, text, attributes),
)


def flatten(*requests):
    return sorted(
        (group.schema_url, scoped.schema_url, *map(str, (group.resource, scoped.scope, span)))
        for request in requests
        for group in request.resource_spans
        for scoped in group.scope_spans
        for span in scoped.spans
    )


def test_what_arrives_is_what_the_stock_encoder_gives(export, receiver):
    backend, relayed = receiver(), receiver()
    sender = export(Otlp(backend.url), capture="all", flush_interval=600)
    relay = export(Otlp(relayed.url), capture="all", flush_interval=600)

    @settings(max_examples=40, suppress_health_check=list(HealthCheck))
    @given(st.lists(spans, min_size=1, max_size=3))
    def check(batch):
        backend.requests.clear(), relayed.requests.clear()
        stock = [encode_spans([span]) for span in batch]
        for span, request in zip(batch, stock, strict=True):
            sender.processor.on_end(span)
            assert relay.processor.submit(request)
        assert sender.flush()
        assert relay.flush()
        assert flatten(*(request.message for request in backend.requests)) == flatten(*stock)
        assert flatten(*(request.message for request in relayed.requests)) == flatten(*stock)

    check()


def test_spans_with_the_same_keys_keep_their_own_values(export, backend):
    sender = export(Otlp(backend.url), flush_interval=600)

    @settings(max_examples=40, suppress_health_check=list(HealthCheck))
    @given(spans, st.lists(st.tuples(values, values), min_size=2, max_size=5))
    def check(like, rows):
        backend.requests.clear()
        batch = [
            ReadableSpan(
                str(number),
                like.context,
                resource=like.resource,
                attributes={"x": x, "y": y},
                start_time=1,
                end_time=2,
                instrumentation_scope=like.instrumentation_scope,
            )
            for number, (x, y) in enumerate(rows)
        ]
        for span in batch:
            sender.processor.on_end(span)
        assert sender.flush()
        arrived = flatten(*(request.message for request in backend.requests))
        assert arrived == flatten(encode_spans(batch))

    check()


def test_bad_values_are_mended_and_the_whole_batch_arrives(export, backend):
    sender = export(Otlp(backend.url), capture="all", resource=Resource({"host": "h\udc80"}))
    odd = {"ru": "привет", "ja": "こんにちは\ud800", "key\udfff": ("a\ud800",), "big": 2**70}
    sender.emit("before")
    with sender.span("name\ud800", odd) as span:
        span.set_status(trace.StatusCode.ERROR, "ошибка \udc00")
        span.add_event("event\ud800", {"why": "\ud800"})
    sender.tracer.start_span("float time", start_time=1.5e9).end(-1)
    assert sender.flush()
    mended = backend.named("name\ufffd")
    assert mended.attributes == {
        "ru": "привет",
        "ja": "こんにちは\ufffd",
        "key\ufffd": ["a\ufffd"],
        "big": str(2**70),
    }
    assert mended.status_message == "ошибка \ufffd"
    assert mended.events == [("event\ufffd", {"why": "\ufffd"})]
    assert len(backend.spans) == 3


def test_a_span_that_cannot_be_encoded_is_dropped_alone(export, backend):
    class Unprintable:
        def __str__(self):
            raise RuntimeError

    sender = export(Otlp(backend.url), flush_interval=600)
    sender.emit("before")
    sender.tracer.start_span(Unprintable()).end()
    sender.emit("after")
    assert not sender.flush()
    assert [span.name for span in backend.spans] == ["before", "after"]
    assert sender.stats.dropped == {"unencodable": 1}
