"""What kernels do to a process, and what is left afterwards."""

import os
import signal
import subprocess
import sys
import time

import psutil
import pytest

from compilecheck.model.events import Died, Finished, last
from compilecheck.model.request import CompileOptions, Job, Limits
from compilecheck.runner.supervisor import Supervisor

from ..support import trace

PRELUDE = "import ctypes, os, signal, subprocess, sys, threading, torch\nlibc = ctypes.CDLL(None)\n"
IN_OP = """\
@torch.library.custom_op("faults::op", mutates_args=())
def op(x: torch.Tensor) -> torch.Tensor:
    {}
    return x + 1
op.register_fake(lambda x: {} or x + 1)
def fn(x):
    return op(x)
"""
FAULT_LINE = 5


def in_op(statement, in_fake="None"):
    return PRELUDE + IN_OP.format(statement, in_fake)


def is_gone(pid):
    deadline = time.monotonic() + 10
    while time.monotonic() < deadline:
        try:
            if psutil.Process(pid).status() == psutil.STATUS_ZOMBIE:
                return True
        except psutil.NoSuchProcess:
            return True
        time.sleep(0.05)
    return False


def run_all(write, sources, *options):
    for name, source in sources.items():
        write(f"{name}.py", source)
    results = trace(*(f"{name}.py:fn" for name in sources), "--backend", "eager", *options, cwd=".")
    return {target.removesuffix(".py:fn"): result for target, result in results.items()}


def test_each_death_has_its_outcome_and_line_and_stops_no_other_target(write):
    deaths = {
        "segfault": ("ctypes.string_at(0)", "crash", "SIGSEGV"),
        "abort": ("libc.abort()", "crash", "SIGABRT"),
        "quiet_exit": ("os._exit(0)", "crash", "status 0"),
        "c_exit": ("libc.exit(3)", "crash", "status 3"),
        "python_exit": ("sys.exit(0)", "target-error", "sys.exit(0)"),
        "hungry": (
            "[bytearray(b'x') * 2**26 for _ in range(64) if not libc.usleep(20000)]",
            "memory",
            "limit of 2G",
        ),
    }
    sources = {name: in_op(statement) for name, (statement, _, _) in deaths.items()}
    sources["beside_a_break"] = PRELUDE + "def fn(x):\n    print(1)\n    ctypes.string_at(0)\n"
    deaths["beside_a_break"] = (None, "crash", "running uncompiled")
    results = run_all(write, {**sources, "healthy": in_op("pass")}, "--max-memory", "2G")
    for name, (_, outcome, words) in deaths.items():
        problem = results[name]["problem"]
        assert (name, results[name]["outcome"], problem["location"]["line"]) == (name, outcome, FAULT_LINE)
        assert words in problem["message"]
    assert results["healthy"]["outcome"] == "pass"


@pytest.mark.slow
def test_a_hang_in_c_that_holds_the_gil(write):
    results = run_all(write, {"hang": in_op("while True: ctypes.PyDLL(None).sleep(1000)")}, "--timeout", "10")
    assert (results["hang"]["outcome"], results["hang"]["problem"]["location"]["line"]) == (
        "timeout",
        FAULT_LINE,
    )


def test_a_crash_only_when_compiled_is_a_finding(write):
    (result,) = run_all(write, {"fake": in_op("pass", in_fake="ctypes.string_at(0)")}).values()
    (finding,) = result["findings"]
    assert (result["outcome"], result["backends"]["eager"]["status"]) == ("findings", "fail")
    assert (finding["rule"], finding["location"]["line"]) == ("backend-failure", 7)
    assert "SIGSEGV" in finding["message"]


@pytest.mark.slow
def test_unruly_targets_still_pass_and_leave_nothing_behind(write, tmp_path):
    healthy = in_op("pass")
    daemon = "sleep 600 & echo $! > daemon.pid"
    results = run_all(
        write,
        {
            "flood": healthy + "for _ in range(200): os.write(1, bytes(range(256)) * 4096)",
            "child": healthy
            + "open('child.pid', 'w').write(str(subprocess.Popen(['sleep', '600'], close_fds=False).pid))",
            "daemon": healthy + f"subprocess.run({daemon!r}, shell=True, start_new_session=True)",
            "thread": healthy + "threading.Thread(target=libc.pause).start()",
            "slow_exit": healthy + "import atexit; atexit.register(libc.sleep, 600)",
            "closer": healthy + "os.closerange(0, 256)",
            "wanderer": healthy + "os.chdir('/')",
            "options": healthy + "import argparse; argparse.ArgumentParser().parse_args()",
            "patcher": healthy + "torch.was_patched = True",
            "after_patcher": healthy + "assert not hasattr(torch, 'was_patched')",
        },
    )
    assert {name: result["problem"] for name, result in results.items() if result["outcome"] != "pass"} == {}
    assert "was cut" in results["flood"]["notes"][0]
    assert is_gone(int((tmp_path / "child.pid").read_text()))
    assert is_gone(int((tmp_path / "daemon.pid").read_text()))


@pytest.mark.slow
def test_scripts_and_a_target_that_kills_its_parent(write):
    parser = "import argparse\nparser = argparse.ArgumentParser()\nparser.add_argument('size')\nparser.parse_args()"
    results = run_all(
        write,
        {
            "script": parser,
            "prompt": "input()",
            "patricide": in_op("os.kill(os.getppid(), signal.SIGKILL); libc.pause()"),
            "healthy": in_op("pass"),
        },
    )
    assert [result["outcome"] for result in results.values()] == [
        "target-error",
        "target-error",
        "crash",
        "pass",
    ]
    assert results["script"]["problem"]["location"]["line"] == 4
    assert "__main__" in results["script"]["problem"]["remedy"]
    assert "required: size" in results["script"]["problem"]["output"]
    assert "no standard input" in results["prompt"]["problem"]["remedy"]


@pytest.mark.parametrize("interruption", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
@pytest.mark.slow
def test_an_interrupted_command_leaves_no_process(write, tmp_path, interruption):
    write(
        "m.py",
        PRELUDE
        + "subprocess.run('sleep 600 & echo $! > a; mv a pid', shell=True, start_new_session=True)\nlibc.sleep(600)",
    )
    (tmp_path / "tmp").mkdir()
    command = subprocess.Popen(
        [sys.executable, "-m", "compilecheck", "trace", "m.py:fn"],
        stderr=subprocess.PIPE,
        env={**os.environ, "TMPDIR": str(tmp_path / "tmp")},
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background shell ignores it
    )
    deadline = time.monotonic() + 300
    while not (tmp_path / "pid").exists() and time.monotonic() < deadline:
        time.sleep(0.05)
    descendants = [child.pid for child in psutil.Process(command.pid).children(recursive=True)]
    command.send_signal(interruption)
    _, errors = command.communicate(timeout=60)

    assert command.returncode not in (0, 1)
    assert b"Traceback" not in errors
    assert all(map(is_gone, [*descendants, int((tmp_path / "pid").read_text())]))
    assert interruption == signal.SIGKILL or not list((tmp_path / "tmp").glob("compilecheck-*"))


def test_where_there_is_no_fork_each_job_gets_a_new_interpreter(write, tmp_path):
    write("crash.py", in_op("libc.abort()"))
    write("healthy.py", in_op("pass"))
    with Supervisor(sys.executable, ["eager"], Limits(), fork=False) as supervisor:
        crashed, passed = (
            supervisor.run(Job(f"{name}:fn", str(tmp_path), CompileOptions(("eager",))), lambda event: None)
            for name in ("crash", "healthy")
        )
    assert last(crashed, Died).status == -signal.SIGABRT
    assert last(passed, Finished)
    assert not last(passed, Died)
