"""Each rule's two examples, as its page shows them."""

import pytest
import torch

from compilecheck import check
from compilecheck.render import rule_pages
from compilecheck.rules.catalog import RULES
from compilecheck.rules.logs import ENVIRONMENT_RULES
from compilecheck.rules.rule import Family

from ..pastes import rules_in_log
from ..support import ROOT

ABOUT_CODE = [
    pytest.param(rule, marks=pytest.mark.gpu if rule == "wrong-stream" else pytest.mark.fork)
    for rule in RULES
    if rule not in ("needs-gpu", "scalar-type", "index-overflow", "reference-mismatch")
    and rule not in ENVIRONMENT_RULES
    and RULES[rule].family is not Family.COST
]


def rules_reported(module):
    if hasattr(module, "example_calls"):
        calls = module.example_calls()
    else:
        calls = [module.example_inputs() if hasattr(module, "example_inputs") else (torch.randn(8, 8),)]
    report = check(module.fn, calls[0], more_calls=calls[1:], backends=["eager", "aot_eager"])
    assert report.result.problem is None, report.to_text(verbose=True)
    return {finding.rule for finding in report.findings}


@pytest.mark.parametrize("rule", ABOUT_CODE)
def test_the_bad_example_gets_its_rule_alone(load, rule):
    its_break = {"ctypes"} if rule == "dangling-pointer" else set()
    assert rules_reported(load(RULES[rule].bad)) == {rule} | its_break


@pytest.mark.parametrize("rule", ABOUT_CODE)
def test_the_good_example_is_quiet(load, rule):
    assert rules_reported(load(RULES[rule].good)) == set()


@pytest.mark.gpu
@pytest.mark.skipif(torch.__version__ < "2.11", reason="inductor passes fp32 here")
def test_the_examples_that_need_inductor(load):
    for source, expected in ((RULES["scalar-type"].bad, ["scalar-type"]), (RULES["scalar-type"].good, [])):
        module = load(source)
        report = check(module.fn, module.example_inputs(), backends="inductor")
        assert [finding.rule for finding in report.findings] == expected, report.to_text(verbose=True)


@pytest.mark.parametrize("rule", sorted(ENVIRONMENT_RULES))
def test_the_examples_that_are_logs(rule):
    assert rules_in_log(RULES[rule].bad) == {rule}
    assert rules_in_log(RULES[rule].good) == set()


def test_the_pages_are_up_to_date():
    pages = {f"{rule.id}.md": rule_pages.page(rule) for rule in RULES.values()}
    pages["README.md"] = rule_pages.index(RULES.values(), links=True)
    written = {path.name: path.read_text(encoding="utf-8") for path in (ROOT / "docs/rules").iterdir()}
    assert written == pages, "run `make docs`"
