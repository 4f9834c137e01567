import os

import pytest

from compilecheck.fixing.reasons import Reason
from compilecheck.fixing.search import Search
from compilecheck.fixing.workers import DraftRunner
from compilecheck.model.errors import UsageError

TWO_CAUSES = """
def fn(x):
    y = x.cos()
    lib.add(x.data_ptr(), y.data_ptr(), x.numel())
    print("half way")
    for _ in range({layers}):
        y = y.sin()
    return y
"""


def test_a_large_target_says_what_was_left_out(fix):
    fixed = fix(TWO_CAUSES.format(layers=210), backends=("eager", "aot_eager"))
    assert fixed.result.outcome.value == "pass"
    assert "other shapes under aot_eager" in [gap.what for gap in fixed.result.fix.not_proved]
    assert "Under eager, it gives the same on the example, other values and 1 other shape." in fixed.result.fix.proved


def test_a_large_target_that_refuses_longer_rows_is_proved_on_more_rows(fix):
    code = TWO_CAUSES.format(layers=210).replace("    y = x.cos()", "    assert x.shape[-1] == 8\n    y = x.cos()")
    fixed = fix(code + "def example_inputs():\n    return (torch.randn(4, 8),)\n", backends=("eager",))
    assert "and 2 other shapes" in fixed.result.fix.proved[0]


def test_an_interrupt_keeps_the_edit_that_is_proved(fix, monkeypatch):
    advance = Search._advance

    def interrupted(search, stage):
        if stage.steps:
            raise KeyboardInterrupt
        return advance(search, stage)

    monkeypatch.setattr(Search, "_advance", interrupted)
    fixed = fix(TWO_CAUSES.format(layers=1))
    assert (fixed.result.outcome.exit_status, fixed.result.problem.message) == (2, "`fix` was interrupted")
    assert ("jit_op" in fixed.code, [finding.rule for finding in fixed.result.findings]) == (True, ["side-effect"])


def test_a_read_only_file_and_a_training_step_take_no_work(fix, monkeypatch):
    monkeypatch.delattr(DraftRunner, "run_task")
    fix("w = torch.ones(8, requires_grad=True)\ndef fn(x):\n    (x * w).sum().backward()\n").is_declined(
        Reason.TRAINING_STEP
    )
    monkeypatch.setattr(os, "access", lambda path, mode: mode != os.W_OK)
    with pytest.raises(UsageError, match="read-only"):
        fix(TWO_CAUSES.format(layers=1))
