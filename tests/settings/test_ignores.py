import pytest

from compilecheck.model.report import Finding, Location, Outcome, Result, Severity
from compilecheck.settings.ignores import without_ignored
from compilecheck.settings.policy import Policy


def judged(tmp_path, source, encoding="utf-8"):
    (tmp_path / "ops.py").write_bytes(source.encode(encoding))
    finding = Finding("lock", Severity.ERROR, "", "", Location("ops.py", 2, "f"))
    return without_ignored(Result("f", Outcome.FINDINGS, findings=(finding,)), Policy(), str(tmp_path))


@pytest.mark.parametrize(
    ("source", "is_ignored"),
    [
        ("\ng()  # compilecheck: ignore[lock]\n", True),
        ("\r\ng()  # noqa #Compilecheck:IGNORE [ctypes, Lock] as agreed", True),
        ("\ng(\n  1,\n)  # compilecheck: ignore[lock]\n", True),
        ("\ng()  # compilecheck: ignore[ctypes]\n", False),
        ("\ng('# compilecheck: ignore[lock]')\n", False),
        ("\ng()\nh()  # compilecheck: ignore[lock]\n", False),
        ("if x:  # compilecheck: ignore[lock]\n  g()\n", False),
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_comment_covers_its_own_statement_and_rules(tmp_path, source, is_ignored, encoding):
    assert judged(tmp_path, source, encoding).outcome is (Outcome.PASS if is_ignored else Outcome.FINDINGS)


@pytest.mark.parametrize(("rules", "complaint"), [("[lokc]", "Did you mean `lock`?"), ("", "names no rule")])
def test_a_comment_that_cannot_be_understood_is_an_error(tmp_path, rules, complaint):
    result = judged(tmp_path, f"\ng()  # compilecheck: ignore{rules}\n")
    assert (result.outcome.exit_status, result.problem.location.line, len(result.findings)) == (2, 2, 1)
    assert complaint in result.problem.message
