"""Forks, signals and deaths, with real processes."""

import signal
import socket
import time
from collections import Counter

import httpx
import pytest

from spanbrake_exporter import Otlp
from spanbrake_exporter.store import Filters, Reader
from support.otlp import Reply, names, wait_until
from support.tools import PATIENT

# A signal that lands just as one long sleep begins is not handled until that sleep is over.
IDLE = "[time.sleep(0.05) for _ in range(12_000)]"

# Without Python's hooks, a child can hang unless every other thread was asleep.
SETTLE = """
    import ctypes, pathlib
    states = "RR"
    while len(states) - states.count("S") > 1:
        time.sleep(0.1)
        threads = pathlib.Path("/proc/self/task").glob("*/stat")
        states = [thread.read_text().rpartition(") ")[2][0] for thread in threads]
"""


def await_ready(process):
    assert process.stdout.readline() == "ready\n"


@pytest.mark.parametrize(("ending", "code"), [("pass", 0), ("1 / 0", 1), ("os._exit(3)", 3)])
def test_spans_are_sent_however_a_script_ends(launch, backend, ending, code):
    process = launch(f"set_up(); emit('one'); {ending}", backend.otlp_env | PATIENT)
    assert process.wait() == code
    assert names(backend) == ["one"]


def test_sigterm_sends_the_spans_and_the_open_run_and_still_kills(launch, backend):
    source = f"""
    set_up()
    with tracer.start_as_current_span("run", attributes=RUN):
        emit("step"); ready(); {IDLE}
    """
    process = launch(source, backend.otlp_env | PATIENT)
    await_ready(process)
    process.terminate()
    assert process.wait() == -signal.SIGTERM
    assert names(backend) == ["run", "step"]
    assert backend.named("run").attributes["spanbrake.run.outcome"] == "interrupted"


@pytest.mark.parametrize(
    "order",
    [
        "signal.signal(signal.SIGTERM, stop); set_up()",
        "set_up(); earlier = signal.signal(signal.SIGTERM, stop)",
    ],
    ids=["set before ours", "chained after ours"],
)
def test_the_applications_sigterm_handler_still_runs(launch, backend, order):
    source = f"""
    earlier = None
    def stop(*details):
        if callable(earlier):
            earlier(*details)
        emit("goodbye"); sys.exit(7)
    {order}
    with tracer.start_as_current_span("outermost"):
        ready(); {IDLE}
    """
    process = launch(source, backend.otlp_env | PATIENT)
    await_ready(process)
    process.terminate()
    assert process.wait() == 7
    assert names(backend) == ["goodbye", "outermost"]


def test_a_signal_that_the_application_blocks_waits_until_it_is_unblocked(launch, backend):
    # Celery's children rely on this while they hold the lock of their pool's queue.
    source = """
    heard = []
    signal.signal(signal.SIGTERM, lambda *_: heard.append(1))
    set_up(); emit("one"); assert processor.force_flush()
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})
    os.kill(os.getpid(), signal.SIGTERM); time.sleep(0.2)
    os.kill(os.getpid(), 0)  # after which Python runs any handler that is due
    assert not heard
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTERM})
    assert heard
    """
    assert launch(source, backend.otlp_env).wait() == 0


def test_shutdown_removes_the_hooks(launch, backend):
    source = """
    state = lambda: (os._exit, signal.getsignal(signal.SIGTERM))
    before = state(); set_up()
    assert state() != before
    processor.shutdown()
    assert state() == before
    """
    assert launch(source, backend.otlp_env).wait() == 0


def test_set_up_loads_nothing_heavy(launch, backend):
    source = """
    set_up()
    print(list({"google.protobuf", "urllib3", "sqlite3", "grpc"} & sys.modules.keys()))
    """
    assert launch(source, backend.otlp_env | backend.langfuse_env).stdout.read() == "[]\n"


def test_spans_are_stored_where_sockets_are_forbidden(launch, home):
    source = """
    import socket
    def refuse(*args):
        raise RuntimeError("this test suite forbids sockets")
    socket.socketpair = refuse
    set_up(destinations=["local"])
    tracer.start_span("run", attributes=RUN).end()
    time.sleep(0.1)
    assert processor.force_flush()
    """
    assert launch(source, PATIENT).wait() == 0
    assert [run.agent for run in Reader(home).runs(Filters())] == ["worker"]


def test_exit_does_not_wait_for_a_hanging_backend_and_loses_nothing(launch, backend, export):
    backend.default = Reply(hang=True)
    source = """
    set_up(flush_interval=0.05, exit_timeout=0.2); emit("one"); input()
    while not processor.stats().spooled:  # a busy machine may need longer than the exit allows
        time.sleep(0.01)
    """
    process = launch(source, backend.otlp_env | {"OTEL_EXPORTER_OTLP_TIMEOUT": 600}, stdin=-1)
    wait_until(lambda: backend.requests)
    process.communicate("\n", timeout=60)
    backend.default = Reply()
    assert export(Otlp(backend.url)).flush()
    assert names(backend) == ["one"]


@pytest.mark.parametrize("fork", ["os.fork", "ctypes.PyDLL(None).fork"], ids=["hooks", "no hooks"])
def test_each_forked_child_exports_its_own_spans_once(launch, backend, fork):
    source = f"""
    set_up(); emit("sent"); assert processor.force_flush(); emit("queued")
    {SETTLE}
    for child in range(3):
        if {fork}() == 0:
            emit(f"child {{child}}"); os._exit(0)
    statuses = [os.wait()[1] for _ in range(3)]
    assert statuses == [0, 0, 0], statuses
    """
    assert launch(source, backend.otlp_env | PATIENT).wait() == 0
    assert names(backend) == ["child 0", "child 1", "child 2", "queued", "sent"]


def test_a_child_forked_without_hooks_can_use_threads_and_locks(launch, backend):
    source = f"""
    import threading
    set_up(); emit("parent"); assert processor.force_flush()
    {SETTLE}
    if ctypes.PyDLL(None).fork() == 0:
        signal.alarm(60)
        # Enough threads to make the C library unmap the stacks that the parent's threads left,
        threads = [threading.Timer(0.05, int) for _ in range(32)]
        [thread.start() for thread in threads]; [thread.join() for thread in threads]
        # and enough locks to reach each slot of CPython's table of waiting threads.
        for lock in [threading.Lock() for _ in range(2000)]:
            lock.acquire(); lock.acquire(timeout=0.00001); lock.release()
        emit("child"); os._exit(0)
    sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
    """
    assert launch(source, backend.otlp_env | PATIENT).wait() == 0
    assert names(backend) == ["child", "parent"]


@pytest.mark.slow
def test_forking_while_the_exporter_loads_and_spools_deadlocks_nothing(launch, backend, export):
    backend.default = Reply(503)
    source = """
    set_up(flush_interval=0.005, exit_timeout=60)
    for child in range(20):
        emit(f"parent {child}"); time.sleep(0.004)
        if os.fork() == 0:
            emit(f"child {child}"); os._exit(0)
    assert not any(os.wait()[1] for _ in range(20))
    """
    assert launch(source, backend.otlp_env).wait(timeout=50) == 0
    backend.default = Reply()
    assert export(Otlp(backend.url)).flush()
    assert names(backend) == sorted(f"{who} {n}" for who in ("parent", "child") for n in range(20))


@pytest.mark.parametrize(
    "method", ["fork", *(pytest.param(m, marks=pytest.mark.slow) for m in ("spawn", "forkserver"))]
)
def test_multiprocessing_children_flush_as_they_end(launch, backend, method):
    source = f"""
    import multiprocessing
    set_up()
    if __name__ == "__main__":
        context = multiprocessing.get_context("{method}")
        child = context.Process(target=emit, args=("process",))
        child.start(); child.join()
        with context.Pool(2) as pool:  # leaving the block sends SIGTERM
            pool.map(emit, "abcd")
    """
    assert launch(source, backend.otlp_env | PATIENT).wait() == 0
    assert names(backend) == [*"abcd", "process"]


def test_a_child_that_is_told_to_stop_as_it_starts_does_stop(launch, backend):
    source = """
    set_up()
    for _ in range(20):
        if (child := os.fork()) == 0:
            time.sleep(60); os._exit(0)
        os.kill(child, signal.SIGTERM)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGTERM
    """
    assert launch(source, backend.otlp_env).wait() == 0


@pytest.mark.slow
def test_gunicorn_with_preload_exports_every_request_once(launch, backend):
    source = """
    set_up(); emit("loaded")
    def serve(environ, respond):
        emit(environ["PATH_INFO"]); respond("200 OK", []); return [str(os.getpid()).encode()]
    """
    with socket.create_server(("127.0.0.1", 0)) as listener:
        number, port = listener.fileno(), listener.getsockname()[1]
        command = f"-m gunicorn --preload -w 2 --max-requests 5 -b fd://{number} app:serve"
        server = launch(source, backend.otlp_env | PATIENT, command.split(), pass_fds=[number])
        workers = {httpx.get(f"http://127.0.0.1:{port}/{n}", timeout=60).text for n in range(22)}
    server.terminate()
    assert server.wait() == 0
    assert len(workers) > 2
    assert names(backend) == sorted(["loaded", *(f"/{n}" for n in range(22))])


@pytest.mark.slow
@pytest.mark.parametrize("is_recycled", [True, False], ids=["recycled", "warm shutdown"])
def test_celery_prefork_exports_every_task_once(launch, backend, tmp_path, is_recycled):
    source = """
    from celery import Celery
    from celery.signals import worker_ready
    os.makedirs("queue", exist_ok=True); os.makedirs("done", exist_ok=True)
    folders = {"data_folder_in": "queue", "data_folder_out": "queue", "polling_interval": 0.05}
    app = Celery(broker="filesystem://", broker_transport_options=folders)
    app.conf.worker_proc_alive_timeout = 120  # or a child that is slow to report gets SIGKILL
    set_up(); emit("loaded")

    @app.task
    def work(name):
        emit(name); open(f"done/{name}", "w").close()

    @worker_ready.connect
    def fill(**_):
        for name in "abcdefg":
            work.delay(name)
    """
    command = "-m celery -q -A app worker -P prefork -c 2 --prefetch-multiplier 8"
    command += " --max-tasks-per-child 1" * is_recycled
    worker = launch(source, backend.otlp_env | PATIENT | {"C_FORCE_ROOT": 1}, command.split())
    wait_until(lambda: len(list(tmp_path.glob("done/*"))) == 7, timeout=120)
    if is_recycled:
        backend.wait_for(7)  # each child has sent its own as it was replaced
    worker.terminate()
    assert worker.wait() == 0
    assert names(backend) == [*"abcdefg", "loaded"]


KILLED = """
set_up(flush_interval=0.05)
with tracer.start_as_current_span("finished", attributes=RUN | {"spanbrake.run.id": "r0"}):
    while not os.path.exists("home/spool.db"):  # until the run is journalled
        time.sleep(0.01)
with tracer.start_as_current_span("run", attributes=RUN):
    for step in "abc":
        with tracer.start_as_current_span(step, attributes={"spanbrake.run.id": "r1"}):
            pass
    while processor.stats().spooled < 8:
        processor.force_flush(100)
    assert not processor.force_flush()  # which saves the open run
    ready(); time.sleep(600)
"""


def test_a_killed_run_shows_as_interrupted_with_the_spans_it_finished(
    launch, receiver, export, monkeypatch, home
):
    apm, langfuse = receiver(default=Reply(401)), receiver(default=Reply(401))
    variables = apm.otlp_env | langfuse.langfuse_env
    variables["SPANBRAKE_DESTINATIONS"] = "otlp,langfuse,local"
    process = launch(KILLED, variables)
    await_ready(process)
    apm.default = langfuse.default = Reply()
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    successor = export()
    assert successor.flush()
    assert "run" not in names(apm)  # its process is still alive

    process.kill()
    process.wait()
    assert successor.flush()
    for backend in (apm, langfuse):
        assert names(backend) == ["a", "b", "c", "finished", "run"]
        run = backend.named("run")
        assert (run.status, run.attributes["spanbrake.run.outcome"]) == ("ERROR", "interrupted")
        assert backend.named("c").parent_id == run.span_id
        assert run.start < run.end < time.time_ns()
    assert langfuse.named("run").attributes["langfuse.observation.level"] == "ERROR"
    assert "interrupted" in [run.outcome for run in Reader(home).runs(Filters())]


def test_a_run_that_was_delivered_is_not_interrupted_by_a_later_kill(launch, backend, export):
    source = """
    set_up(flush_interval=0.05)
    with tracer.start_as_current_span("run", attributes=RUN):
        while not os.path.exists("home/spool.db"):  # until the run is journalled
            time.sleep(0.01)
    assert processor.force_flush()
    os.kill(os.getpid(), signal.SIGKILL)
    """
    assert launch(source, backend.otlp_env).wait() == -signal.SIGKILL
    assert export(Otlp(backend.url)).flush()
    assert backend.named("run").status == "UNSET"


def test_a_request_in_flight_when_the_process_dies_is_sent_again(launch, backend, export):
    backend.script(Reply(hang=True))
    source = """
    set_up(flush_interval=0.05); emit("one")
    while not processor.stats().spooled:
        time.sleep(0.01)
    ready(); time.sleep(600)
    """
    process = launch(source, backend.otlp_env | {"OTEL_EXPORTER_OTLP_TIMEOUT": 600})
    await_ready(process)
    wait_until(lambda: backend.requests)
    successor = export(Otlp(backend.url))
    assert not successor.flush(0.3)  # a live process is sending it
    assert backend.spans == []
    process.kill()
    process.wait()
    assert successor.flush()
    assert names(backend) == ["one"]


@pytest.mark.slow
def test_many_processes_share_one_spool_and_send_nothing_twice(launch, receiver):
    backend = receiver(default=Reply(503))
    source = """
    set_up(flush_interval=0.02); ready(); input()
    for n in range(300):
        emit(f"{os.getpid()} {n}"); time.sleep(0.001)
    ready()
    while not processor.force_flush(500):
        pass
    """
    processes = []
    for _ in range(4):
        processes.append(launch(source, backend.otlp_env, stdin=-1))
        await_ready(processes[-1])  # it has read the script, which the next launch writes again
    for process in processes:
        process.stdin.write("\n")
        process.stdin.close()
    for process in processes:
        await_ready(process)
    backend.default = Reply(delay=0.02)
    assert [process.wait() for process in processes] == [0] * 4
    assert Counter(Counter(names(backend)).values()) == {1: 1200}


def test_a_disk_that_fills_up_loses_nothing_while_the_process_lives(launch, backend):
    backend.default = Reply(503)
    source = """
    import resource
    sys.dont_write_bytecode = True  # Python would keep a .pyc that the limit cut short
    resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000))
    set_up(flush_interval=0.02)
    for n in range(30):
        tracer.start_span(str(n), attributes={"note": "word " * 4000}).end(); time.sleep(0.01)
    while processor.stats().queued:
        time.sleep(0.01)
    ready(); assert processor.force_flush(60_000)
    """
    process = launch(source, backend.otlp_env)
    await_ready(process)
    backend.default = Reply()
    assert process.wait() == 0
    assert names(backend) == sorted(map(str, range(30)))
