import os
import signal
import socket
import subprocess
import sys
import threading

import psutil
import pytest

from profiler.capture.process import KeptProcess
from profiler.core.errors import MachineError
from tests.support.nvml.waiting import is_running, wait_until

PYTHON = [sys.executable, "-I", "-S", "-c"]
LONG_GRACE_S = 600

# A server, a worker, a child in its own session and a daemon. Each prints its id when ready.
TREE = """
import os, signal, sys, time
if "stubborn" in sys.argv:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
def stay():
    os.write(1, b"%d\\n" % os.getpid())
    time.sleep(120)
    os._exit(0)
if not os.fork():
    stay()
if not os.fork():
    os.setsid()
    stay()
if not (middle := os.fork()):
    os.setsid()
    if not os.fork():
        stay()
    os._exit(0)
os.waitpid(middle, 0)
stay()
"""

# Stands for kvscope: keeps a stubborn tree, and prints the ids of its keeper and members.
OWNER = """
import os, signal, sys, time
from profiler.capture.process import KeptProcess
signal.signal(signal.SIGINT, signal.default_int_handler)
with KeptProcess([sys.executable, "-ISc", sys.argv[1], "stubborn"], {}, 0.05) as server:
    pids = [int(server.output.readline()) for _ in range(4)]
    if "fork" in sys.argv and not os.fork():
        sys.stdin.read()
        os._exit(0)
    print(server.keeper_pid, *pids, flush=True)
    time.sleep(120)
"""


def read_pids(server):
    return [int(server.output.readline()) for _ in range(4)]


def survivors(pids):
    return [pid for pid in pids if is_running(pid)]


@pytest.fixture
def start():
    started = []

    def start(code, *arguments, grace_s=LONG_GRACE_S, env=None):
        started.append(KeptProcess([*PYTHON, code, *arguments], env or {}, grace_s))
        return started[-1]

    yield start
    for server in started:
        server.stop()
        server.output.close()


def test_output_and_exit_status_come_back(start):
    server = start("import os; os.write(1, b'out '); os.write(2, b'err'); os._exit(7)")
    assert server.output.read() == b"out err"
    server.stop()
    assert server.poll() == 7


def test_the_servers_environment_is_exact_and_does_not_reach_the_keeper(tmp_path, monkeypatch):
    (tmp_path / "json.py").write_text("raise SystemExit('the wrong json')")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    env = {"PYTHONHOME": "/nowhere", "PATH": os.defpath, "GREETING": "grüß dich"}
    with KeptProcess(["env"], env, 1) as server, server.output:
        lines = server.output.read().decode().splitlines()
    assert dict(line.split("=") for line in lines) == env


@pytest.mark.parametrize(
    ("mode", "cause"),
    [(None, "No such file"), (0o644, "Permission denied"), (0o755, "Exec format error")],
)
def test_a_command_that_cannot_run_names_the_cause(tmp_path, mode, cause):
    program = tmp_path / "vllm"
    if mode:
        program.write_text("not a program")
        program.chmod(mode)
    with pytest.raises(MachineError, match=f"Cannot run {program}: {cause}"):
        KeptProcess([str(program)], {}, 1)


def test_other_systems_get_a_message(monkeypatch):
    monkeypatch.setattr(sys, "platform", "darwin")
    with pytest.raises(MachineError, match="needs Linux"):
        KeptProcess(["true"], {}, 1)


def test_a_tree_that_obeys_term_ends_without_using_up_the_grace(start):
    with start(TREE) as server:
        pids = read_pids(server)
        descendants = psutil.Process(server.keeper_pid).children(recursive=True)
        assert sorted(process.pid for process in descendants) == sorted(pids)
        assert os.getsid(0) not in {os.getsid(server.keeper_pid), os.getsid(server.pid)}
        assert server.poll() is None
    assert survivors([*pids, server.keeper_pid]) == []
    assert server.poll() == -signal.SIGTERM
    assert server.output.read() == b""


def test_the_server_has_time_to_shut_down(start):
    server = start(
        "import signal, sys, time\n"
        "signal.signal(signal.SIGTERM, lambda *_: (time.sleep(0.1), print('bye'), sys.exit(0)))\n"
        "print('ready', flush=True); time.sleep(120)"
    )
    server.output.readline()
    server.stop()
    assert (server.poll(), server.output.read()) == (0, b"bye\n")


def test_a_stubborn_tree_is_killed_and_a_lookalike_is_spared(start):
    with start(TREE, "stubborn", grace_s=0.05) as bystander:
        spared = read_pids(bystander)
        with start(TREE, "stubborn", grace_s=0.05) as server:
            pids = read_pids(server)
        assert (survivors(pids), server.poll()) == ([], -signal.SIGKILL)
        assert survivors(spared) == spared


def test_a_crash_takes_the_rest_of_the_tree_with_it(start):
    server = start(TREE, "stubborn", grace_s=0.05)
    pids = read_pids(server)
    os.kill(server.pid, signal.SIGKILL)
    assert server.output.read() == b""
    assert survivors(pids) == []
    assert wait_until(lambda: server.poll() == -signal.SIGKILL)


def test_ctrl_c_while_stopping_skips_the_grace(start):
    server = start(
        "import os, signal, time\n"
        "signal.signal(signal.SIGTERM, lambda *_: os.write(1, b'no\\n'))\n"
        "os.write(1, b'ready\\n'); time.sleep(1200)"
    )
    server.output.readline()
    main_thread = threading.get_ident()

    def interrupt_once_term_is_refused():
        server.output.readline()
        signal.pthread_kill(main_thread, signal.SIGINT)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Thread(target=interrupt_once_term_is_refused).start()
    try:
        with pytest.raises(KeyboardInterrupt):
            server.stop()
    finally:
        signal.signal(signal.SIGINT, previous)
    assert server.poll() == -signal.SIGKILL


@pytest.mark.parametrize(
    ("number", "mode"),
    [(signal.SIGINT, ""), (signal.SIGTERM, ""), (signal.SIGKILL, ""), (signal.SIGKILL, "fork")],
    ids=["int", "term", "kill", "kill with a fork holding the socket"],
)
@pytest.mark.slow
def test_nothing_outlives_the_owner(number, mode):
    with subprocess.Popen(
        [sys.executable, "-c", OWNER, TREE, mode],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
    ) as owner:
        pids = [int(word) for word in owner.stdout.readline().split()]
        assert len(survivors(pids)) == 5
        owner.send_signal(number)
        assert wait_until(lambda: not survivors(pids))


def test_a_schedulers_warning_to_the_keeper_stops_the_tree(start):
    server = start(TREE)
    pids = read_pids(server)
    os.kill(server.keeper_pid, signal.SIGUSR2)
    assert server.output.read() == b""
    assert survivors(pids) == []


def test_the_server_is_killed_if_its_keeper_is(start):
    server = start("import time; print(flush=True); time.sleep(120)")
    server.output.readline()
    os.kill(server.keeper_pid, signal.SIGKILL)
    assert wait_until(lambda: server.poll() == -signal.SIGKILL and not is_running(server.pid))


def test_only_the_trees_own_listener_counts(start):
    server = start(
        "import os, socket, time\n"
        "if not os.fork():\n"
        "    listener = socket.create_server(('127.0.0.1', 0))\n"
        "    print(listener.getsockname()[1], flush=True)\n"
        "time.sleep(120)"
    )
    port = int(server.output.readline())
    with socket.create_server(("127.0.0.1", 0)) as stranger:
        assert server.listens_on(stranger.getsockname()[1]) is False
    assert server.listens_on(port) is True
    server.stop()
    assert server.listens_on(port) is False
