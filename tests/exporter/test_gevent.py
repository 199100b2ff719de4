"""Under gevent, the exporter's threads are greenlets of the application's own thread."""

import signal
import socket
import textwrap

import httpx
import pytest

from support.otlp import names
from support.tools import PATIENT

PATCH = "from gevent import monkey; monkey.patch_all()\n"


@pytest.fixture(params=["before the import", "after the import"])
def patched(request, launch, backend):
    first = f"{PATCH}import runpy; runpy.run_path('app.py')"
    command = ("-c", first) if request.param == "before the import" else ("app.py",)
    later = PATCH * (request.param == "after the import")
    return lambda source: launch(
        later + textwrap.dedent(source), backend.otlp_env | PATIENT, command
    )


def test_a_flush_and_the_exit_deliver(patched, backend):
    process = patched("set_up(); emit('one'); assert processor.force_flush(); emit('two')")
    assert process.wait() == 0
    assert names(backend) == ["one", "two"]


def test_threads_that_began_before_the_patch_still_deliver(launch, backend, capfd):
    source = f"""
    set_up(); emit("one"); assert processor.force_flush()
    {PATCH}
    time.sleep(0.001)  # gevent can deadlock if two threads make its first event loop together
    emit("two"); assert processor.force_flush(); emit("three")
    processor.shutdown(); time.sleep(0.2)
    """
    assert launch(source, backend.otlp_env | PATIENT).wait() == 0
    assert names(backend) == ["one", "three", "two"]
    assert "Traceback" not in capfd.readouterr().err


@pytest.mark.parametrize(
    ("handler", "code"),
    [
        ("signal.SIG_DFL", -signal.SIGTERM),
        ("lambda *_: os._exit(3)", 3),
        ("lambda *_: sys.exit(4)", 4),
        ("lambda *_: 1 / 0", 5),
    ],
    ids=["none", "os._exit", "sys.exit", "raises"],
)
def test_sigterm_in_the_event_loop_sends_the_spans_and_keeps_its_effect(
    patched, backend, handler, code
):
    process = patched(f"""
    import gevent
    signal.signal(signal.SIGTERM, {handler}); set_up(); emit("one")
    gevent.get_hub().loop.run_callback(os.kill, os.getpid(), signal.SIGTERM)
    try:
        time.sleep(120)
    except ZeroDivisionError:
        sys.exit(5)
    """)
    assert process.wait() == code
    assert names(backend) == ["one"]


def test_sigterm_in_the_exporters_own_greenlet_sends_the_spans(patched, backend):
    process = patched("""
    from spanbrake_exporter import Scrubber
    signals = [signal.SIGTERM]
    def interrupt(text):
        if text == "now" and signals:
            signal.raise_signal(signals.pop())
        return text
    set_up(scrubber=Scrubber([interrupt]), capture="all", flush_interval=0.05)
    tracer.start_span("one", attributes={"input.value": "now"}).end()
    time.sleep(120)
    """)
    assert process.wait() == -signal.SIGTERM
    assert names(backend) == ["one"]


def test_greenlets_that_outlive_a_fork_leave_the_parents_spans_to_it(patched, backend, capfd):
    process = patched("""
    set_up(flush_interval=1); emit("sent"); assert processor.force_flush(); emit("queued")
    if os.fork() == 0:
        emit("child"); time.sleep(1.5); os._exit(0)
    assert os.waitpid(-1, 0)[1] == 0
    """)
    assert process.wait() == 0
    assert names(backend) == ["child", "queued", "sent"]
    assert capfd.readouterr().err == ""


@pytest.mark.slow
def test_gunicorns_gevent_workers_with_preload_export_every_request_once(launch, backend):
    source = """
    set_up(); emit("loaded")
    def serve(environ, respond):
        emit(environ["PATH_INFO"]); respond("200 OK", []); return [b""]
    """
    with socket.create_server(("127.0.0.1", 0)) as listener:
        number, port = listener.fileno(), listener.getsockname()[1]
        command = f"-m gunicorn -k gevent --preload -b fd://{number} app:serve"
        server = launch(source, backend.otlp_env | PATIENT, command.split(), pass_fds=[number])
        for n in range(10):
            httpx.get(f"http://127.0.0.1:{port}/{n}", timeout=60).raise_for_status()
    server.terminate()
    assert server.wait() == 0
    assert names(backend) == [*(f"/{n}" for n in range(10)), "loaded"]
