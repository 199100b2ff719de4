import shutil
import subprocess

import pytest

from collector.programs import HERE
from collector.servers import built
from support.otlp import Receiver
from support.serving import PATIENCE, Serve
from support.tools import clean_env, program


@pytest.mark.slow
def test_a_node_agent_has_its_loop_flagged_and_its_calls_priced(tmp_path):
    script = shutil.copy(HERE / "node/agent.mjs", tmp_path)
    (tmp_path / "node_modules").symlink_to(built("js-sdk") / "node_modules")
    with Receiver() as backend, Serve(hold=600, **backend.otlp_env) as serve:
        env = clean_env(
            OTEL_EXPORTER_OTLP_ENDPOINT=serve.url, OTEL_EXPORTER_OTLP_COMPRESSION="gzip"
        )
        subprocess.run([program("node"), script], env=env, check=True, timeout=PATIENCE)
        serve.stop()
    run = backend.named("invoke_agent concierge").attributes
    assert (run["spanbrake.loop.kind"], run["spanbrake.loop.action"]) == ("repeat", "stop")
    assert run["spanbrake.run.cost_usd"] == pytest.approx(8 * (1000 * 3 + 100 * 15) / 1e6)
    failures = [span.attributes.get("spanbrake.failure.type") for span in backend.spans]
    assert failures.count("loop") == 1
