"""`run` leaves the program's signals and processes as they would be without it."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from ..support import run

JSON = ("--format", "json", "-o", "report.json")
ECHO = """
    import os, signal, sys
    heard = signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP, signal.SIGTSTP}
    print(os.getpid(), len(signal.pthread_sigmask(signal.SIG_BLOCK, heard)), flush=True)
    while (number := signal.sigwait(heard)) != signal.SIGRTMAX:
        print(int(number), flush=True)
"""


def result():
    return json.loads(Path("report.json").read_text())["results"][0]


def eventually(holds):
    deadline = time.monotonic() + 60
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@contextlib.contextmanager
def echoing(write, ignored=(), **options):
    """Start a program that prints each signal it gets, as a shell starts a job: in a process group of its own."""

    def prepare():
        os.setpgid(0, 0)
        for number in (signal.SIGINT, signal.SIGQUIT, signal.SIGTSTP, *ignored):
            signal.signal(number, signal.SIG_IGN if number in ignored else signal.SIG_DFL)

    write("echo.py", ECHO)
    command = [sys.executable, "-m", "compilecheck", "run", *JSON, "echo.py"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, preexec_fn=prepare, **options) as process:
        try:
            program, blocked = map(int, process.stdout.readline().split())
            assert blocked == 0
            yield process, program
        finally:
            process.kill()


def rest_of(process):
    process.send_signal(signal.SIGRTMAX)
    return process.stdout.read(), process.wait()


@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_each_signal_reaches_the_program_once_and_is_no_failure(write, send):
    names = ("QUIT", "ALRM", "WINCH", "XCPU", "USR1", "USR2", "ABRT", "PIPE", "CONT", "TTIN", "RTMIN")
    with echoing(write) as (process, _):
        for number in (getattr(signal, f"SIG{name}") for name in names):
            send(process.pid, number)
            assert int(process.stdout.readline()) == number
        assert rest_of(process) == ("", 0)


@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_the_command_is_suspended_and_continued_along_with_the_program(write, send):
    with echoing(write) as (process, program):
        send(process.pid, signal.SIGTSTP)
        assert os.WSTOPSIG(os.waitpid(process.pid, os.WUNTRACED)[1]) == signal.SIGTSTP
        assert psutil.Process(program).status() == psutil.STATUS_STOPPED
        send(process.pid, signal.SIGCONT)
        assert int(process.stdout.readline()) == signal.SIGCONT
        assert rest_of(process) == ("", 0)


def test_a_signal_that_was_ignored_at_the_start_stays_ignored_and_interrupts_nothing(write):
    with echoing(write, ignored=(signal.SIGHUP, signal.SIGTERM)) as (process, program):
        status = dict(line.split(":", 1) for line in Path(f"/proc/{program}/status").read_text().splitlines())
        for number in (signal.SIGHUP, signal.SIGTERM):
            assert int(status["SigIgn"], 16) >> (number - 1) & 1
            process.send_signal(number)
            assert int(process.stdout.readline()) == number
        assert rest_of(process) == ("", 0)


@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_a_killed_command_leaves_no_process_and_no_folder(write, tmp_path, send):
    (scratch := tmp_path / "scratch").mkdir()
    with echoing(write, env={**os.environ, "TMPDIR": str(scratch)}) as (process, program):
        started = [child.pid for child in psutil.Process(process.pid).children()]
        assert program in started
        assert os.listdir(scratch)
        send(process.pid, signal.SIGKILL)
        eventually(lambda: all(map(is_gone, started)))
    assert os.listdir(scratch) == []


def test_a_limit_counts_and_ends_a_descendant_whose_parent_is_gone(write):
    write(
        "daemon.py",
        """
        import os, time
        if os.fork() == 0:
            os.setsid()
            if parent := os.fork():
                os._exit(0)
            print(os.getpid(), flush=True)
            held = b"x" * 2**27
        time.sleep(600)
        """,
    )
    done = run("run", "--max-memory", "100M", *JSON, "daemon.py")
    assert result()["outcome"] == "memory"
    eventually(lambda: is_gone(int(done.stdout)))


def old_pythons():
    pyenv = Path(os.environ.get("PYENV_ROOT", "~/.pyenv")).expanduser()
    found = [*pyenv.glob("versions/2.*/bin/python"), *pyenv.glob("versions/3.[6-9].*/bin/python")]
    return list(map(str, found)) or list(filter(None, [shutil.which("python2")]))


def test_no_child_is_disturbed_whatever_its_python_and_its_environment(write):
    write("site/sitecustomize.py", "import sys; sys.custom = True")
    write("json.py", "MINE = True")
    write(
        "children.py",
        """
        import os, subprocess, sys
        check = "import json, sys; print(json.MINE and hasattr(sys, 'custom'))"
        bare = {name: value for name, value in os.environ.items() if not name.startswith("COMPILECHECK")}
        with_site = {**os.environ, "PYTHONPATH": os.environ.get("PYTHONPATH", "") + os.pathsep + "site"}
        for python in sys.argv[1:]:
            for variables in (os.environ, with_site, bare, {**os.environ, "COMPILECHECK_WATCH": "absent"}):
                subprocess.run([python, "-B", "-c", check], env=variables, check=True, stderr=subprocess.STDOUT)
        """,
    )
    arguments = [str(Path("children.py").absolute()), sys.executable, *old_pythons()]
    command = [sys.executable, "-I", "-m", "compilecheck", "run", *arguments]
    watched = subprocess.run(command, capture_output=True, text=True, check=True)
    assert watched.stdout == subprocess.check_output([sys.executable, *arguments], text=True)
    assert watched.stdout.split()[:2] == ["False", "True"]
