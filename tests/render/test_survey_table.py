import pytest

from compilecheck.model.audit import KernelKind
from compilecheck.model.report import BackendResult, Finding, Outcome, Result, Severity, Status, SurveyedKernel
from compilecheck.render.survey_table import _cells

BREAK = Finding("compiler-disable", Severity.ERROR, "it is disabled", "Remove that.")


@pytest.mark.parametrize(
    ("op", "with_adapt", "remedy"),
    [(None, Status.PASS, '`adapt("lib")`'), (None, Status.FAIL, "Mend it."), ("Scan", Status.PASS, "Mend it.")],
)
def test_adapt_is_the_remedy_for_a_wrong_result_that_it_removes(op, with_adapt, remedy):
    wrong = Finding("wrong-result", Severity.ERROR, "it differs", "Mend it.", op=op)
    kernel = SurveyedKernel(KernelKind.AUTOGRAD_FUNCTION, None, Status.FAIL, BackendResult(with_adapt), Status.FAIL)
    result = Result("lib:Scan", Outcome.FINDINGS, findings=(BREAK, wrong), kernel=kernel)
    assert _cells(result, "lib")[2:] == ("wrong-result", remedy)
