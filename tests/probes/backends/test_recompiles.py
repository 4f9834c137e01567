import pytest
import torch

from compilecheck import check


def only_finding(report):
    assert report.result.problem is None, report.to_text(verbose=True)
    (finding,) = report.findings
    return finding


def with_calls(fn, calls, **options):
    return check(fn, calls[0], more_calls=calls[1:], **{"backends": "eager", **options})


def test_a_size_is_named_with_the_loop_that_needs_it():
    def total(rows):
        return sum(rows[index] for index in range(len(rows)))

    finding = only_finding(with_calls(total, [(torch.ones(n, 2),) for n in range(2, 14)]))
    assert (finding.rule, finding.severity) == ("recompile", "error")
    assert "`rows.size(0)` keeps changing" in finding.message
    assert "range(len(rows))" in finding.location.source


def test_a_few_recompiles_for_one_argument_are_a_warning():
    def scale(x, label):
        return x * len(label + "!")

    calls = [(torch.ones(2), label) for label in "abcde"]
    report = with_calls(scale, calls)
    assert only_finding(report).severity == "warning"
    assert "`label` keeps changing" in only_finding(report).message
    assert report.passed
    assert not with_calls(scale, calls, fail_on="warning").passed


def test_changing_state_shows_with_a_single_example():
    class Warmup(torch.nn.Module):
        history = ""

        def forward(self, x):
            self.history += "."
            return x * len(self.history)

    finding = only_finding(check(Warmup(), (torch.ones(2),), backends="eager"))
    assert finding.rule == "recompile"
    assert "`Warmup.history` keeps changing" in finding.message


@pytest.mark.parametrize(
    "calls",
    [
        [(torch.ones(n, 3),) for n in (4, 5, 6, 1, 7, 8, 9, 10, 11, 12)],
        [(torch.ones(2, dtype=dtype),) for dtype in (torch.half, torch.bfloat16, torch.float, torch.double)],
    ],
)
def test_recompiles_that_settle_are_quiet_under_each_backend(calls):
    report = with_calls(lambda x: x * 2, calls, backends=["eager", "aot_eager"])
    assert (report.passed, report.findings) == (True, ())


def test_dynamic_is_passed_on():
    calls = [(torch.ones(n),) for n in (4, 5, 6)]
    graphs = [with_calls(torch.sin, calls, dynamic=d).result.backends["eager"].graphs for d in (True, None, False)]
    assert graphs == [1, 2, 3]


SHARED = """
    import torch
    def cast(function):
        def wrapper(x):
            return function(x.float())
        return wrapper
    FAMILY = [cast(getattr(torch, name)) for name in "sin cos tan exp abs neg relu tanh sigmoid sign".split()]
"""


def test_a_shared_wrapper_is_quiet_until_its_limit_is_used(load):
    module = load(SHARED)
    assert check(module.FAMILY[-1], (torch.ones(2),), backends="eager").passed


@pytest.mark.parametrize("compiled_before", [8, 9])  # the ninth makes Dynamo skip the code for good
def test_a_shared_wrapper_at_its_limit(load, compiled_before):
    module = load(SHARED)
    for function in module.FAMILY[:compiled_before]:
        torch.compile(function, backend="eager")(torch.ones(2))
    finding = only_finding(check(module.FAMILY[-1], (torch.ones(2),), backends="eager"))
    assert (finding.rule, finding.location.line) == ("shared-wrapper", 5)
    assert "wrapper.__code__ = wrapper.__code__.replace()" in finding.remedy


def test_a_limit_reached_inside_an_op_is_not_silent(load):
    module = load(f"""{SHARED}
    COMPILED = [torch.compile(function, backend="eager") for function in FAMILY]
    @torch.library.custom_op("ops::every", mutates_args=())
    def every(x: torch.Tensor) -> torch.Tensor:
        return sum(function(x) for function in COMPILED).to(x.dtype)
    every.register_fake(lambda x: torch.empty_like(x))
    def fn(x):
        return every(x)
    """)
    finding = only_finding(check(module.fn, (torch.ones(2),), backends="eager"))
    assert finding.rule == "shared-wrapper"
    assert "runs uncompiled" in finding.message


@pytest.mark.parametrize("call", ["x.sin()", "helper(x)"])  # torch is content if it compiles the helper
def test_a_frame_that_dynamo_skips(load, call):
    module = load(f"""
        def helper(x):
            return x.sin()
        def fn(x):
            return {call} * 2
    """)
    torch._dynamo.eval_frame.skip_code(module.fn.__code__)
    finding = only_finding(check(module.fn, (torch.ones(2),), backends="eager"))
    assert (finding.rule, finding.location.line) == ("other-break", 4)
    assert "Dynamo skips `fn`" in finding.message


def test_a_dynamo_that_is_switched_off_is_no_pass():
    with torch._dynamo.config.patch(disable=True):
        report = check(lambda x: x + 1, (torch.ones(2),), backends="eager")
    assert "turns Dynamo off" in only_finding(report).message
    assert report.result.backends["eager"].status == "fail"
