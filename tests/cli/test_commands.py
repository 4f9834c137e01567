import os
import pty
import re
import subprocess
import sys

import pytest

from compilecheck.rules.catalog import RULES

from ..support import ROOT, run, run_here

BROKEN = "def fn(x):\n    print('from the target')\n    return x + 1\n"


def on_terminal(*arguments, **environment):
    ours, theirs = pty.openpty()
    clean = {name: value for name, value in os.environ.items() if name != "NO_COLOR"}
    command = [sys.executable, "-m", "compilecheck", *arguments]
    process = subprocess.Popen(command, stdout=theirs, stderr=theirs, env={**clean, "TERM": "xterm", **environment})
    os.close(theirs)
    shown = b""
    try:
        while chunk := os.read(ours, 65536):
            shown += chunk
    except OSError:  # how Linux says that the other end has closed
        pass
    process.wait()
    os.close(ours)
    return shown.decode()


def test_a_terminal_gets_progress_and_colour_unless_told_not_to(write):
    write("m.py", BROKEN)
    shown = on_terminal("trace", "m.py:fn")
    assert "m.py:fn: starting torch" in shown
    assert "\x1b[1;31merror[side-effect]" in shown
    plain = on_terminal("trace", "m.py:fn", NO_COLOR="1")
    assert "error[side-effect]" in plain
    assert "\x1b" not in plain


def test_output_to_a_file_with_torchs_own_error(write, tmp_path):
    write("m.py", "import os\nos.chdir('/')\n" + BROKEN)
    done = run_here("trace", "m.py:fn", "-v", "--output", "report.txt")
    assert (done.returncode, done.stdout) == (1, "")
    report = (tmp_path / "report.txt").read_text()
    assert "--> m.py:4" in report
    assert "torch's error" in report


def test_the_command_never_imports_torch(write):
    write("m.py", BROKEN)
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "compilecheck", "trace", "m.py:fn"],
        capture_output=True,
        text=True,
    )
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == 1
    assert "psutil" in imported
    assert not {"torch", "m"} & imported


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--backend", "aot-eager"], "Did you mean `aot_eager`?"),
        (["--mode", "reduce_overhead"], "Did you mean `reduce-overhead`?"),
        (["--ignore", "subproces"], "Did you mean `subprocess`?"),
        (["--format", "jsno"], "Did you mean `json`?"),
        (["--device", "gpu"], "unknown device"),
        (["--fail-on", "warnings"], "Did you mean `warning`?"),
        (["-i", "f23[4]"], "Did you mean"),
        (["--inputs", "missing.pt"], "no file `missing.pt`"),
        (["--timeout", "0"], "positive"),
        (["--max-memory", "lots"], "not an amount"),
        (["--python", "no-such-python"], "not an interpreter"),
        (["--output", "no/such/report.txt"], "no folder"),
        (["--output", "m.py"], "overwritten"),
    ],
)
def test_a_wrong_option_is_one_line(write, options, message):
    write("m.py", BROKEN)
    done = run_here("trace", "m.py:fn", *options)
    assert (done.returncode, done.stdout) == (2, "")
    assert message in done.stderr
    assert len(done.stderr.splitlines()) == 1


def test_explain():
    assert RULES["lock"].summary in run("explain", "LOCK").stdout
    assert all(rule in run("explain").stdout for rule in ("lock", "recompile", "wrong-result"))
    assert "Remedy" in on_terminal("explain", "lock")
    assert "Did you mean `ctypes`?" in run("explain", "ctype").stderr


@pytest.mark.parametrize(
    ("command", "page"),
    [*((name, name) for name in ("trace", "survey", "fix", "bench", "run", "env")), ("explain", "env")],
)
def test_the_manual_lists_every_option(command, page):
    options = set(re.findall(r"(?<![\w-])--[a-z-]+", run(command, "--help").stdout)) - {"--help"}
    manual = (ROOT / f"docs/reference/{page}.md").read_text()
    assert "--format" in options
    assert {option for option in options if f"`{option}" not in manual} == set()


def test_a_second_v_shows_a_debug_log(write):
    write("m.py", "def fn(x):\n    return x + 1\n")
    done = run("trace", "m.py:fn", "--backend", "eager", "-vv")
    assert (done.returncode, "compilecheck.runner.supervisor: BackendRan(" in done.stderr) == (0, True)
