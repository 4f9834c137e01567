import json
from pathlib import Path

import jsonschema

from compilecheck.model.report import Finding, Location, Outcome, Report, Result, Severity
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


def test_a_finding_of_the_environment_needs_no_place():
    log = valid_run(run("env", "--from", "-", "--format", "sarif", input="torch==2.7.1\ntriton==3.5.0\n").stdout)
    assert [(result["ruleId"], result["level"]) for result in log["results"]] == [("triton-skew", "error")]


def test_users_text_is_neither_link_nor_placeholder(tmp_path):
    finding = Finding("lock", Severity.NOTE, "`kernel[grid](1)` {0}", "", Location("a b/#é:.py", 0, ""))
    report = Report("trace", {}, (Result("f", Outcome.PASS, findings=(finding,)),))
    (result,) = valid_run(sarif.render(report, tmp_path))["results"]
    assert result["message"]["text"].startswith(r"`kernel\[grid\](1)` {{0}}")
    assert result["locations"][0]["physicalLocation"]["artifactLocation"]["uri"] == "a%20b/%23%C3%A9%3A.py"
