"""Router, Kafka, workers and ``spanbrake serve``, all real, in front of a scripted APM."""

import time
from collections import Counter
from contextlib import ExitStack

import pytest
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest

from collector.servers import Collector, Kafka
from support.otlp import Receiver, Reply, wait_until
from support.serving import (
    PATIENCE,
    PROTOBUF,
    TOKEN,
    Serve,
    Trace,
    body_of,
    free_port,
    http,
    interleaved,
    looping,
    marked_in_process,
    post,
    send,
    varied_run,
    verdict,
)

pytestmark = pytest.mark.slow

WORKER = ["sidecar", "gateway/worker"]
BEARER = {"Authorization": f"Bearer {TOKEN}"}


def metrics_to(receiver):
    return f"exporters::otlp_http/apm::metrics_endpoint: {receiver.url}/kept"


def total(receiver, name, **labels):
    return sum(
        point.as_double or point.as_int
        for request in list(receiver.requests)
        for group in ExportMetricsServiceRequest.FromString(request.body).resource_metrics
        for scope in group.scope_metrics
        for metric in scope.metrics
        if metric.name == name
        for point in metric.sum.data_points
        if labels.items() <= {one.key: one.value.string_value for one in point.attributes}.items()
    )


@pytest.mark.timeout(900)
def test_two_replicas_give_the_verdicts_of_in_process_detection(tmp_path):
    traces = [varied_run(seed) for seed in range(10_000)]
    spans = interleaved(traces)
    expected = {key: verdict(values) for key, values in marked_in_process(traces).items()}
    with ExitStack() as stack:
        start = stack.enter_context
        kafka, metrics = start(Kafka()), start(Receiver())
        router = start(Collector(["gateway/router"], **kafka.client_env))
        assert post(router.url, body_of(spans[:1])).status_code == 401
        apms = [start(Receiver()), start(Receiver())]
        for number, apm in enumerate(apms):
            port = free_port()
            worker = Collector(
                WORKER,
                apm=apm.url,
                settings=[metrics_to(metrics)],
                WORKER_NAME=f"worker-{number}",
                SERVE_ENDPOINT=f"http://127.0.0.1:{port}",
                **kafka.client_env,
            )
            words = ["--port", port, "--home", tmp_path / str(number)]
            start(Serve(*words, hold=10, OTEL_EXPORTER_OTLP_ENDPOINT=start(worker).url))

        def both_have_their_share():
            # A rebalance splits the runs that are under way, so let it finish first.
            probes = [Trace() for _ in range(20)]
            send(router.url, [probe.span("probe", own=probe.root) for probe in probes], **BEARER)
            time.sleep(0.5)
            return all(apm.spans for apm in apms)

        wait_until(both_have_their_share, PATIENCE)
        for at in range(0, len(spans), 500):
            send(router.url, spans[at : at + 500], **BEARER)

        def arrived(apm):
            return [span for span in apm.spans if span.name != "probe"]

        wait_until(lambda: sum(len(arrived(apm)) for apm in apms) >= len(spans), 600)
        wait_until(lambda: total(metrics, "spanbrake.gateway.runs") >= len(traces), PATIENCE)

    first, second = ({span.trace_id for span in arrived(apm)} for apm in apms)
    assert not first & second
    assert min(len(first), len(second)) > 4000
    found = [(span.span_id, verdict(span.attributes)) for apm in apms for span in arrived(apm)]
    assert len(found) == len(expected)
    assert [(key, marks) for key, marks in found if marks != expected[key]][:3] == []
    kinds = Counter(marks.get("spanbrake.loop.kind") for _, marks in found)
    assert min(kinds["repeat"], kinds["cycle"], kinds["repeated_failure"]) > 500
    cost = sum(marks.get("gen_ai.usage.cost", 0) for marks in expected.values())
    assert total(metrics, "spanbrake.gateway.cost") == pytest.approx(cost)


def test_nothing_is_lost_when_a_worker_is_killed_while_serve_is_down():
    runs = [looping(Trace(seed)) for seed in range(20)]
    for _ in range(4):
        runs[0].tool("read", {}, "x" * 2_000_000)
    runs[1].chat({f"llm.input_messages.{n}.message.content": "x" * 50_000 for n in range(40)})
    spans = interleaved(runs)
    measured = ExportMetricsServiceRequest()
    metric = measured.resource_metrics.add().scope_metrics.add().metrics.add(name="shop.orders")
    metric.sum.data_points.add(as_int=3)
    with Kafka() as kafka, Receiver() as apm, Receiver() as metrics, Receiver() as down:
        down.default = Reply(503)
        settings = {"apm": apm.url, "settings": [metrics_to(metrics)], **kafka.client_env}
        worker = Collector(WORKER, WORKER_NAME="worker", SERVE_ENDPOINT=down.url, **settings)
        with Collector(["gateway/router"], **kafka.client_env) as router:
            send(router.url, spans, **BEARER)
            body, headers = measured.SerializeToString(), PROTOBUF | BEARER
            assert http(
                "POST", f"{router.url}/v1/metrics", content=body, headers=headers
            ).is_success
        with worker, Serve(OTEL_EXPORTER_OTLP_ENDPOINT=worker.url) as serve:
            wait_until(lambda: total(metrics, "shop.orders") == 3, PATIENCE)
            # Long enough for the offsets to have been committed, had they moved.
            wait_until(lambda: len(down.requests) >= 4, PATIENCE)
            worker.kill()
            worker.env["SERVE_ENDPOINT"] = serve.url
            worker.start()
            arrived = apm.wait_for(len(spans), PATIENCE)
    assert {int(span.span_id, 16) for span in arrived} == {span.context.span_id for span in spans}


class Sampler:
    """A sampling worker with no baseline. Spans are sent to it as serve would send them."""

    def __init__(self, stack, wait):
        self.apm, self.metrics = stack.enter_context(Receiver()), stack.enter_context(Receiver())
        worker = Collector(
            [*WORKER, "gateway/sampling"],
            apm=self.apm.url,
            settings=[metrics_to(self.metrics)],
            KAFKA_BROKER=f"127.0.0.1:{free_port()}",
            WORKER_NAME="worker",
            KEEP_PERCENT=0,
            SAMPLING_WAIT=wait,
        )
        self.worker = stack.enter_context(worker)

    def has_dropped_a_trace(self):
        lines = http("GET", self.worker.own_metrics).text.splitlines()
        return any("global_count_traces_sampled" in one and "not_sampled" in one for one in lines)


def finished(trace, **totals):
    usual = {"spanbrake.root": True, "spanbrake.run.outcome": "completed"}
    trace.agent(attributes=usual | {f"spanbrake.run.{key}": v for key, v in totals.items()})


def test_sampling_keeps_failed_looped_and_expensive_runs_whole_and_counts_every_run():
    healthy, failed, looped, expensive = runs = [looping(Trace(), turns=2) for _ in range(4)]
    for run in runs:
        run.chat({"gen_ai.usage.cost": 0.25})
    failed.tool("pay", {}, None, {"spanbrake.failure.type": "permanent"})
    looped.tool("search", {}, "", {"spanbrake.loop.action": "warn", "spanbrake.loop.kind": "cycle"})
    for run in runs:
        finished(run, cost_usd=1.5 if run is expensive else 0.25)
    kept = [span for run in runs if run is not healthy for span in run.spans]
    with ExitStack() as stack:
        sampler = Sampler(stack, wait="10m")
        for span in interleaved(runs):
            send(sampler.worker.url, [span])
        sampler.apm.wait_for(len(kept), PATIENCE)
        wait_until(lambda: total(sampler.metrics, "spanbrake.gateway.runs") == 4, PATIENCE)
        sampler.worker.stop()
    assert sorted(int(span.span_id, 16) for span in sampler.apm.spans) == sorted(
        span.context.span_id for span in kept
    )
    assert total(sampler.metrics, "spanbrake.gateway.cost") == 1.0
    cycles = {"spanbrake.loop.kind": "cycle"}
    assert total(sampler.metrics, "spanbrake.gateway.loop.steps", **cycles) == 1


def test_a_failure_after_the_sampler_gave_up_on_the_run_still_arrives():
    run = looping(Trace(), turns=2)
    with ExitStack() as stack:
        sampler = Sampler(stack, wait="1s")
        send(sampler.worker.url, run.spans)
        wait_until(sampler.has_dropped_a_trace, PATIENCE)
        run.spans.clear()
        run.chat()
        run.tool("pay", {}, None, {"spanbrake.failure.type": "permanent"})
        finished(run, outcome="failed", cost_usd=0.5)
        send(sampler.worker.url, run.spans)
        sampler.apm.wait_for(3, PATIENCE)
        sampler.worker.stop()
    chat, failure, agent = sorted(sampler.apm.spans, key=lambda span: span.end)
    assert int(chat.span_id, 16) == run.spans[0].context.span_id
    assert failure.attributes["spanbrake.failure.type"] == "permanent"
    assert agent.attributes["spanbrake.run.cost_usd"] == 0.5
