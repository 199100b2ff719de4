"""What the adapters share. None of this needs a framework."""

import inspect
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import spanbrake
from spanbrake.integrations import framework
from spanbrake.integrations.framework import SUPPORTED, AgentOptions, Guard, Range, supported
from spanbrake.runtime.current import current_run
from support.tools import clean_env

HERE = Path(__file__).parent


@pytest.fixture
def install(tmp_path, monkeypatch):
    def a_framework_at(version):
        folder = tmp_path / f"toy_agents-{version}.dist-info"
        folder.mkdir()
        (folder / "METADATA").write_text(f"Name: toy-agents\nVersion: {version}\n")
        monkeypatch.syspath_prepend(tmp_path)

    monkeypatch.setitem(framework.SUPPORTED, "toy_agents", Range("toy-agents", "1.7", "2"))
    return a_framework_at


@pytest.mark.parametrize("version", ["1.7", "1.7.0rc1", "1.10.3", "1.99.0.post1+local"])
def test_a_supported_version_passes_in_silence(install, caplog, monkeypatch, version):
    install(version)
    monkeypatch.setenv("SPANBRAKE_STRICT_INTEGRATIONS", "1")
    with supported("toy_agents"):
        pass
    assert caplog.messages == []


@pytest.mark.parametrize("version", ["0.9", "1.6.99", "2.0.0a1", "10.0"])
def test_another_version_gets_one_message_that_names_the_range(install, caplog, version):
    install(version)
    for _ in range(2):
        with supported("toy_agents"):
            pass
    (message,) = caplog.messages
    assert f"toy-agents>=1.7,<2, but {version} is installed" in message


def test_strictness_refuses_another_version(install, monkeypatch):
    install("2.1")
    monkeypatch.setenv("SPANBRAKE_STRICT_INTEGRATIONS", "1")
    with pytest.raises(ImportError, match=r"toy-agents>=1\.7,<2"), supported("toy_agents"):
        pass


def test_a_missing_framework_names_the_extra(install):
    with pytest.raises(ImportError, match=r"spanbrake\[toy-agents\]"), supported("toy_agents"):
        import toy_agents  # noqa: F401


@pytest.mark.parametrize("name", SUPPORTED)
def test_each_adapter_has_its_extra_and_an_environment(name):
    project = tomllib.loads((HERE.parents[1] / "pyproject.toml").read_text())["project"]
    assert str(SUPPORTED[name]) in project["optional-dependencies"][name.replace("_", "-")]
    assert any(name in pins.read_text().splitlines()[0].split() for pins in HERE.glob("envs/*"))
    assert f"`{SUPPORTED[name]}`" in (HERE.parents[1] / "docs/frameworks.md").read_text()


def test_no_adapter_is_imported_unasked():
    program = "import sys, spanbrake\nspanbrake.instrument()\nprint(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", program], env=clean_env(), text=True)
    assert not {f"spanbrake.integrations.{name}" for name in SUPPORTED} & set(modules.split())


def test_a_guard_takes_what_an_agent_takes():
    assert list(AgentOptions.__annotations__) == list(inspect.signature(spanbrake.agent).parameters)


def test_a_bad_option_fails_at_set_up():
    with pytest.raises(ValueError, match="budget_usd"):
        Guard({"budget_usd": -1})
    with pytest.raises(TypeError, match="budget"):
        Guard({"budget": 1})


def test_only_a_guard_with_nothing_of_its_own_joins_the_enclosing_run():
    @spanbrake.tool
    def delegate():
        with Guard({}).invocation("helper") as inner:
            return inner.run

    with spanbrake.agent("outer"):
        outer = current_run()
        with Guard({}).invocation("plain") as joined:
            assert joined.run is outer
        with Guard({"max_turns": 3}).invocation("limited") as limited:
            assert (limited.run.name, limited.run.parent) == ("limited", outer)
        assert delegate().parent is outer


@pytest.mark.parametrize("is_wrapped", [False, True])
def test_a_stop_reaches_the_caller_whatever_the_framework_made_of_it(is_wrapped):
    def careless_framework():
        with Guard({"policy": lambda *_: spanbrake.policy.deny("No")}).invocation():
            try:
                spanbrake.tool(name="pay")(lambda: None)()
            except Exception as error:
                if is_wrapped:
                    raise RuntimeError("The step failed") from error

    with pytest.raises(spanbrake.PolicyDenied):
        careless_framework()
