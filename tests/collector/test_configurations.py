"""The shipped files, checked without running them."""

import re
import subprocess
import sys

import kubernetes_validate
import pytest
import yaml

from collector.programs import CONFIGS
from collector.servers import SECRETS, validate

VENDORS = sorted(f"apm/{path.stem}" for path in CONFIGS.glob("apm/*.yaml"))
WORKER = ["sidecar", "langfuse", "apm/honeycomb", "gateway/worker"]
COMBINATIONS = [
    ["sidecar"],
    ["sidecar", "langfuse"],
    *(["sidecar", "langfuse", vendor] for vendor in VENDORS),
    ["gateway/router"],
    WORKER,
    [*WORKER, "gateway/sampling"],
    ["sidecar", "apm/jaeger", "gateway/worker", "gateway/sampling"],
]
COLLECTOR_FILES = [
    *(CONFIGS / name for name in ("sidecar.yaml", "langfuse.yaml")),
    *CONFIGS.glob("apm/*.yaml"),
    *CONFIGS.glob("gateway/*.yaml"),
]
RESOURCES = [
    resource
    for path in sorted(CONFIGS.glob("kubernetes/*.yaml"))
    for resource in yaml.safe_load_all(path.read_text())
]
PODS = {
    resource["metadata"]["name"]: resource["spec"]["template"]["spec"]
    for resource in RESOURCES
    if "template" in resource["spec"]
}
COMPOSE = yaml.safe_load((CONFIGS / "compose/compose.yaml").read_text())["services"]
VERSION = yaml.safe_load((CONFIGS / "builder.yaml").read_text())["dist"]["version"]


def variables(tmp_path):
    return {
        **SECRETS,
        "APM_ENDPOINT": "http://127.0.0.1:4418",
        "KAFKA_BROKER": "127.0.0.1:9092",
        "WORKER_NAME": "worker-0",
        "COLLECTOR_QUEUE_DIR": tmp_path,
    }


def containers(pod):
    return pod.get("initContainers", []) + pod["containers"]


@pytest.mark.slow
@pytest.mark.parametrize("files", COMBINATIONS, ids="+".join)
def test_the_collector_accepts_each_combination(files, tmp_path):
    result = validate(files, **variables(tmp_path))
    assert result.returncode == 0, result.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("files", "absent"), [(["sidecar"], "APM_ENDPOINT"), (["gateway/router"], "GATEWAY_TOKEN")]
)
def test_the_collector_refuses_to_start_without_what_it_needs(files, absent, tmp_path):
    given = {name: value for name, value in variables(tmp_path).items() if name != absent}
    assert validate(files, **given).returncode != 0


@pytest.mark.slow
@pytest.mark.parametrize("name", PODS)
def test_the_collector_accepts_what_each_pod_gives_it(name, tmp_path):
    (collector,) = [one for one in containers(PODS[name]) if one["name"] == "collector"]
    by_name = {path.name: path.relative_to(CONFIGS).with_suffix("") for path in COLLECTOR_FILES}
    files = [by_name[flag.removeprefix("--config=/etc/spanbrake/")] for flag in collector["args"]]
    given = {one["name"]: one["value"] for one in collector["env"] if "value" in one}
    result = validate(files, **variables(tmp_path), **given)
    assert result.returncode == 0, result.stderr


def test_no_configuration_is_left_unvalidated():
    validated = {CONFIGS / f"{name}.yaml" for files in COMBINATIONS for name in files}
    assert validated == set(COLLECTOR_FILES)


def test_secrets_come_from_the_environment_and_have_no_default():
    text = "\n".join(path.read_text() for path in COLLECTOR_FILES)
    secret = r"^ +(?:[\w-]*(?:api-key|team)|Authorization|username|password|token): (.*)"
    values = [value.removeprefix("Basic ") for value in re.findall(secret, text, re.MULTILINE)]
    assert sorted(values) == sorted(f"${{env:{name}}}" for name in SECRETS)


def test_langfuse_gets_only_traces_and_over_http():
    used = [
        (name, exporter)
        for path in COLLECTOR_FILES
        for name, pipeline in yaml.safe_load(path.read_text())
        .get("service", {})
        .get("pipelines", {})
        .items()
        for exporter in pipeline.get("exporters", [])
        if "langfuse" in exporter
    ]
    assert used == [("traces/langfuse", "otlp_http/langfuse")]


@pytest.mark.slow
@pytest.mark.parametrize("version", ["1.29", "1.37"])
def test_the_manifests_fit_the_kubernetes_schemas(version):
    for resource in RESOURCES:
        assert kubernetes_validate.validate(resource, version, strict=True) == version
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate({**RESOURCES[0], "misspelt": 1}, version, strict=True)


@pytest.mark.slow
def test_the_compose_file_fits_its_schema():
    schema = ["--builtin-schema", "vendor.compose-spec"]
    command = [sys.executable, "-m", "check_jsonschema", *schema, CONFIGS / "compose/compose.yaml"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout


@pytest.mark.parametrize("name", ["my-agent", "my-agent-job", "spanbrake-worker"])
def test_the_sidecar_outlives_the_application_and_lets_a_job_finish(name):
    (sidecar,), (application,) = PODS[name]["initContainers"], PODS[name]["containers"]
    assert sidecar["restartPolicy"] == "Always"
    assert "startupProbe" in sidecar
    given = {one["name"]: one["value"] for one in application["env"]}
    assert given["SPANBRAKE_DESTINATIONS"] == "otlp"


@pytest.mark.parametrize("name", PODS)
def test_containers_are_unprivileged_and_limited(name):
    assert PODS[name]["securityContext"]["runAsNonRoot"] is True
    for container in containers(PODS[name]):
        assert container["securityContext"]["allowPrivilegeEscalation"] is False
        assert container["resources"]["limits"]["memory"]


def test_every_image_of_the_collector_is_the_version_that_is_tested():
    files = [*CONFIGS.glob("kubernetes/*"), *CONFIGS.glob("compose/*")]
    text = "\n".join(path.read_text() for path in files)
    assert set(re.findall(r"opentelemetry-collector-contrib:(\S+)", text)) == {VERSION}


def test_compose_names_stages_and_files_that_exist():
    dockerfile = (CONFIGS / "compose/Dockerfile").read_text()
    stages = set(re.findall(r"^FROM \S+ AS (\w+)", dockerfile, re.MULTILINE))
    assert {one["build"]["target"] for one in COMPOSE.values() if "build" in one} <= stages
    for sources in re.findall(r"^COPY (?!--from)(.*) \S+$", dockerfile, re.MULTILINE):
        assert all((CONFIGS.parent / source).exists() for source in sources.split())
    files = [flag.split("/etc/spanbrake/")[1][:-5] for flag in COMPOSE["collector"]["command"]]
    assert files in COMBINATIONS
    assert COMPOSE["agent"]["environment"]["SPANBRAKE_DESTINATIONS"] == "otlp"
