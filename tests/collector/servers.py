"""The real Collector, Kafka and Jaeger, on loopback."""

import os
import socket
import subprocess
from pathlib import Path

from collector.programs import CONFIGS, PROGRAMS
from support.serving import TOKEN, Process, answers, free_port
from support.tools import clean_env, missing, program

SECRETS = {
    "LANGFUSE_PUBLIC_KEY": "pk-lf-dummy",
    "LANGFUSE_SECRET_KEY": "sk-lf-dummy",
    "DD_API_KEY": "dummy-datadog",
    "HONEYCOMB_API_KEY": "dummy-honeycomb",
    "GRAFANA_OTLP_AUTH": "ZHVtbXk6Z3JhZmFuYQ==",
    "NEW_RELIC_LICENSE_KEY": "dummy-new-relic",
    "GATEWAY_TOKEN": TOKEN,
}


def built(name):
    folder = PROGRAMS[name].folder
    if not folder.exists():
        needs = PROGRAMS[name].needs
        missing(f"{name} is not built: with {needs} on PATH, run tests/collector/programs.py")
    return folder


def otelcol():
    """The Collector under test. OTELCOL may name another, such as the stock otelcol-contrib."""
    return os.environ.get("OTELCOL") or built("collector") / "otelcol"


def _flags(files):
    return [f"--config={CONFIGS / name}.yaml" for name in files]


def validate(files, **variables):
    command = [otelcol(), "validate", *_flags(files)]
    return subprocess.run(command, env=clean_env(**variables), capture_output=True, text=True)


class Collector(Process):
    """Runs the shipped files. Every endpoint is on loopback, whatever their defaults are."""

    def __init__(self, files, *, apm=None, langfuse=None, settings=(), **variables):
        port = free_port()
        self.own_metrics = f"http://127.0.0.1:{port}/metrics"
        reader = {"pull": {"exporter": {"prometheus": {"host": "127.0.0.1", "port": port}}}}
        settings = [f"service::telemetry::metrics::readers: {[reader]}", *settings]
        overrides = [f"--config=yaml:{setting}" for setting in settings]
        super().__init__([otelcol(), *_flags(files), *overrides], **SECRETS, **variables)
        http, grpc, health, unused = (f"127.0.0.1:{free_port()}" for _ in range(4))
        self.url, self._health = f"http://{http}", f"http://{health}"
        self.env |= {
            "COLLECTOR_HTTP_ENDPOINT": http,
            "COLLECTOR_GRPC_ENDPOINT": grpc,
            "COLLECTOR_HEALTH_ENDPOINT": health,
            "COLLECTOR_QUEUE_DIR": str(Path(self._folder.name, "queue")),
            "APM_ENDPOINT": apm or f"http://{unused}",
            "LANGFUSE_BASE_URL": langfuse or f"http://{unused}",
        }

    def ready(self):
        return answers(self._health)


class Kafka(Process):
    """One broker, which makes topics of four partitions when they are first used."""

    def __init__(self):
        java = [program("java"), "-Xmx512m", "-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1"]
        self._java = [*java, "-cp", f"{built('kafka')}/libs/*"]
        super().__init__([*self._java, "kafka.Kafka"])
        self.address, controller = (f"127.0.0.1:{free_port()}" for _ in range(2))
        self._settings = Path(self._folder.name, "server.properties")
        self._settings.write_text(f"""
            process.roles=broker,controller
            node.id=1
            controller.quorum.voters=1@{controller}
            controller.listener.names=CONTROLLER
            listeners=PLAINTEXT://{self.address},CONTROLLER://{controller}
            advertised.listeners=PLAINTEXT://{self.address}
            log.dirs={self._folder.name}/data
            num.partitions=4
            offsets.topic.replication.factor=1
            offsets.topic.num.partitions=1
            group.initial.rebalance.delay.ms=0
        """)
        self.command.append(str(self._settings))
        self.client_env = {"KAFKA_BROKER": self.address, "KAFKA_PLAINTEXT": "true"}

    def start(self):
        options = ["format", "-t", "c3BhbmJyYWtlLXRlc3RzLg", "-c", self._settings]
        command = [*self._java, "kafka.tools.StorageTool", *options]
        subprocess.run(command, env=self.env, check=True, capture_output=True)
        return super().start()

    def ready(self):
        host, port = self.address.split(":")
        with socket.socket() as probe:
            return probe.connect_ex((host, int(port))) == 0


class Jaeger(Process):
    def __init__(self):
        super().__init__([built("jaeger") / "jaeger"], OTEL_TRACES_SAMPLER="always_off")
        otlp, query, grpc = (f"127.0.0.1:{free_port()}" for _ in range(3))
        self.url, self.query = f"http://{otlp}", f"http://{query}"
        settings = Path(self._folder.name, "jaeger.yaml")
        settings.write_text(f"""
            extensions:
              jaeger_storage: {{backends: {{main: {{memory: {{max_traces: 100}}}}}}}}
              jaeger_query:
                storage: {{traces: main}}
                http: {{endpoint: "{query}"}}
                grpc: {{endpoint: "{grpc}"}}
            receivers:
              otlp: {{protocols: {{http: {{endpoint: "{otlp}"}}}}}}
            exporters:
              jaeger_storage_exporter: {{trace_storage: main}}
            service:
              telemetry: {{metrics: {{level: none}}}}
              extensions: [jaeger_storage, jaeger_query]
              pipelines:
                traces: {{receivers: [otlp], exporters: [jaeger_storage_exporter]}}
        """)
        self.command.append(f"--config={settings}")

    def ready(self):
        return answers(f"{self.query}/api/services")
