import pytest
import torch

from compilecheck import check

from . import faulty, sound

pytestmark = pytest.mark.fork


@pytest.mark.parametrize("name", [*faulty.CASES, *sound.CASES])
def test_each_case_gets_its_findings_and_no_others(name):
    target = (faulty.CASES | sound.CASES)[name]
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):  # torch 2.7's fullgraph leaves it off
        report = check(target, target.inputs(), backends="eager")
    text = report.to_text(verbose=True)
    assert [f"{finding.severity.value}[{finding.rule}]" for finding in report.findings] == target.expect, text
    assert target.says in " ".join(text.split()), text
    stopped = ("raise", "killed", "stopped", "itself failed")
    assert not [gap for gap in report.result.not_checked if any(word in gap.reason for word in stopped)], text
