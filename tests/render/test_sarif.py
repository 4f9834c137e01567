import json
from pathlib import Path

import jsonschema
import pytest

from compilecheck.model.report import Boundary, Change, Finding, Location, Outcome, Report, Result, Severity
from compilecheck.render import sarif

from ..support import ROOT, run

SCHEMA = json.loads((Path(__file__).parent / "sarif/schema-2.1.0.json").read_bytes())


def valid_run(text):
    jsonschema.validate(log := json.loads(text), SCHEMA)
    return log["runs"][0]


def test_a_trace_gives_places_paths_and_what_could_not_be_checked():
    targets = ("examples/softplus.py:fn", "examples/softplus.py:absent")
    log = valid_run(run("trace", *targets, "--format", "sarif", cwd=ROOT).stdout)
    first = log["results"][0]
    assert first["ruleId"] == log["tool"]["driver"]["rules"][first["ruleIndex"]]["id"] == "subprocess"
    place = first["locations"][0]["physicalLocation"]
    assert (place["artifactLocation"]["uri"], place["region"]["startLine"]) == ("examples/softplus.py", 25)
    assert len(first["codeFlows"][0]["threadFlows"][0]["locations"]) == 3
    assert not log["invocations"][0]["executionSuccessful"]
    assert "absent" in log["invocations"][0]["toolExecutionNotifications"][-1]["message"]["text"]


def line_of(location):
    physical = location["physicalLocation"]
    return physical["artifactLocation"]["uri"], physical["region"]["startLine"]


@pytest.mark.parametrize(("source", "file"), [("-", "requirements.txt"), ("frozen.txt", "frozen.txt")])
def test_a_finding_of_the_environment_is_shown_in_the_listing_or_the_projects_file(write, source, file):
    listing = write("frozen.txt", "torch==2.7.1\ntriton==3.5.0\n").read_text()
    write("requirements.txt", "torch")
    (result,) = valid_run(run("env", "--from", source, "--format", "sarif", input=listing).stdout)["results"]
    assert (result["ruleId"], result["level"], line_of(result["locations"][0])) == ("triton-skew", "error", (file, 1))


@pytest.mark.parametrize(
    ("callers", "tests", "expected"),
    [
        ((Location("caller.py", 7, "call"),), (), ("caller.py", 7)),
        ((), ("test_it.py::Case::test_exec[a.b]",), ("test_it.py", 2)),
        ((), (), ("model.py", 3)),
    ],
)
def test_code_that_is_in_no_file_is_shown_at_the_nearest_line_that_is(write, tmp_path, callers, tests, expected):
    write("test_it.py", "class Case:\n    def test_exec(self): pass")
    write("model.py", "import torch\n\ndef fn(): pass")
    place = Location("<string>", 2, "made")
    boundary = Boundary("<string>", 1, "made", Change.WRAP)
    path = (*callers, place, place)
    finding = Finding("lock", Severity.ERROR, "", "", place, boundary=boundary, call_path=path, tests=tests)
    report = Report("trace", {}, (Result("model.py:fn", Outcome.FINDINGS, findings=(finding,)),))
    (result,) = valid_run(sarif.render(report, tmp_path))["results"]
    steps = [step["location"] for step in result["codeFlows"][0]["threadFlows"][0]["locations"]]
    assert set(map(line_of, (*result["locations"], *result["relatedLocations"], *steps))) == {expected}


def test_a_baseline_that_cannot_be_updated_is_no_success(write):
    write("known.json", "")
    write("spoils.py", "open('known.json', 'w').write('{')")
    options = ("--baseline", "known.json", "--update-baseline", "--format", "sarif", "-o", "out.sarif")
    assert run("run", *options, "spoils.py").returncode == 2
    assert not valid_run(Path("out.sarif").read_text())["invocations"][0]["executionSuccessful"]


def test_users_text_is_neither_link_nor_placeholder(tmp_path):
    finding = Finding("lock", Severity.NOTE, "`kernel[grid](1)` {0}", "", Location("a b/#é:.py", 0, ""))
    report = Report("trace", {}, (Result("f", Outcome.PASS, findings=(finding,)),))
    (result,) = valid_run(sarif.render(report, tmp_path))["results"]
    assert result["message"]["text"].startswith(r"`kernel\[grid\](1)` {{0}}")
    assert result["locations"][0]["physicalLocation"]["artifactLocation"]["uri"] == "a%20b/%23%C3%A9%3A.py"
