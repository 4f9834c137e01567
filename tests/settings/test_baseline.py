import dataclasses
import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from compilecheck.model.errors import UsageError
from compilecheck.model.report import Finding, Location, NotChecked, Outcome, Problem, Report, Result, Scope, Severity
from compilecheck.settings.baseline import Baseline
from compilecheck.settings.policy import Policy

from ..support import run

SOURCE = "def f(x):\n    log('a')\n    log('a')\ndef g(x):\n    log('a')\n"


@pytest.fixture
def project(tmp_path):
    (folder := tmp_path / "project").mkdir()
    (folder / "pyproject.toml").touch()
    (folder / "ops.py").write_text(SOURCE)
    return folder


def found(line, function="f", severity=Severity.ERROR, file="ops.py"):
    return Finding("side-effect", severity, "", "", Location(file, line, function))


def settled(folder, *findings, target="ops.py:f", updating=False, problem=None, policy=None, start=None, gaps=()):
    result = Result(target, Outcome.CRASH if problem else Outcome.FINDINGS, findings=findings, problem=problem)
    result = dataclasses.replace(result, not_checked=tuple(NotChecked("", "", what) for what in gaps))
    baseline = Baseline.opened(folder / "known.json", start or folder, updating=updating)
    return baseline.settled(Report("trace", {}, (result,)), policy or Policy())


def test_a_run_that_left_out_part_of_the_audit_keeps_those_entries(project):
    rules = ["fake-mismatch", "side-effect", "wrong-stream"]
    settled(project, *(dataclasses.replace(found(2), rule=rule) for rule in rules), updating=True)
    stale = [settled(project, gaps=gaps).baseline.stale for gaps in ([Scope.AUDIT], [Scope.GPU], [])]
    assert [[entry.rule for entry in entries] for entries in stale] == [["side-effect"], rules[:2], rules]


def test_it_survives_moved_lines_formatting_and_another_checkout(project):
    assert settled(project, found(2), updating=True).exit_status == 0
    other = shutil.move(project, project.with_name("other"))
    (other / "ops.py").write_text("import os\n\n" + SOURCE.replace("log('a')", 'log( "a" )  # why'))
    (other / "inner").mkdir()
    report = settled(other, found(4, file=str(other / "ops.py")), target="../ops.py:f", start=other / "inner")
    assert (report.exit_status, report.baseline.known, report.baseline.stale) == (0, 1, ())


@pytest.mark.parametrize("new", [found(3), found(5, "g")])
def test_an_equal_line_elsewhere_is_new(project, new):
    settled(project, found(2), updating=True)
    assert settled(project, found(2), new).results[0].findings == (new,)


def test_a_known_warning_does_not_excuse_an_error(project):
    settled(project, found(2, severity=Severity.WARNING), updating=True)
    assert settled(project, found(2)).exit_status == 1


def test_an_entry_is_stale_only_once_all_that_showed_it_have_run_without_it(project):
    settled(project, found(2), updating=True)
    settled(project, found(2), target="train.py", updating=True)
    (project / "train.py").touch()
    assert not settled(project, updating=True).baseline.stale
    assert not settled(project, target="train.py", problem=Problem("crashed")).baseline.stale
    assert not settled(project, target="train.py", policy=Policy(ignored={"side-effect"})).baseline.stale
    assert [entry.code for entry in settled(project, target="train.py", updating=True).baseline.stale] == ["log('a')"]
    assert json.loads((project / "known.json").read_text()) == {"baseline_version": 1, "entries": []}


def test_an_entry_whose_line_is_gone_is_stale_whatever_ran(project):
    settled(project, found(2), updating=True)
    (project / "ops.py").write_text("def f(x): pass\n")
    assert len(settled(project, target="other:f").baseline.stale) == 1


def test_the_file_does_not_depend_on_the_order_of_findings(project):
    findings = [found(2), found(3), found(5, "g")]
    settled(project, *findings, updating=True)
    first = (project / "known.json").read_bytes()
    (project / "known.json").unlink()
    settled(project, *reversed(findings), updating=True)
    assert (project / "known.json").read_bytes() == first


def test_a_failed_write_leaves_the_old_file(project, monkeypatch):
    settled(project, found(2), updating=True)
    before = {path: path.read_bytes() for path in project.iterdir()}

    def full(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(UsageError, match="No space left"):
        settled(project, found(3), updating=True)
    assert {path: path.read_bytes() for path in project.iterdir()} == before


VERSION_1 = """
{"baseline_version": 1, "entries": [
  {"file": "ops.py", "function": "f", "code": "log('a')", "copy": 0, "rule": "side-effect", "severity": "error",
   "seen_in": ["ops.py:f"]}]}
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_version_1_opens_however_it_was_saved(project, encoding):
    (project / "known.json").write_text(VERSION_1, encoding, newline="\r\n")
    assert settled(project, found(2)).exit_status == 0


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (VERSION_1.replace('version": 1', 'version": 2'), "Upgrade compilecheck"),
        (VERSION_1.replace("side-effect", "side_effect"), "Did you mean `side-effect`?"),
        (VERSION_1.replace('"copy": 0', '"copy": "0"'), "entries[0].copy"),
        (f"<<<<<<< HEAD\n{VERSION_1}", "merge conflict"),
        ('{"schema_version": 1}', "some other file"),
        ("[" * 100_000, "not valid JSON"),
    ],
    ids=range(6),
)
def test_a_file_that_cannot_be_read_is_not_overwritten(project, content, complaint):
    (project / "known.json").write_text(content)
    done = run("trace", "ops.py:f", "--baseline", "known.json", "--update-baseline", cwd=project)
    assert (done.returncode, (project / "known.json").read_text()) == (2, content)
    assert complaint in done.stderr


def test_updates_that_overlap_keep_every_entry_and_leave_no_lock_file(project):
    count = 8
    (project / "many.py").write_text("".join(f"log({number})\n" for number in range(count)))
    baselines = [Baseline.opened(project / "known.json", project, updating=True) for _ in range(count)]

    def update(number):
        result = Result(f"many.py:f{number}", Outcome.FINDINGS, findings=(found(number + 1, file="many.py"),))
        return baselines[number].settled(Report("trace", {}, (result,)), Policy()).baseline.added

    with ThreadPoolExecutor(count) as pool:
        assert list(pool.map(update, range(count))) == [1] * count
    assert len(json.loads((project / "known.json").read_text())["entries"]) == count
    assert sorted(os.listdir(project)) == ["known.json", "many.py", "ops.py", "pyproject.toml"]
