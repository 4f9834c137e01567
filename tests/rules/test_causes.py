"""A backend's failure is joined only with the finding that causes it."""

import pytest
import torch

from compilecheck import check

pytestmark = pytest.mark.fork

SOURCE = """
    import torch

    def op(name, fake=torch.empty_like, backward=None):
        schema = "(Tensor x) -> Tensor"
        made = torch.library.custom_op(f"ops::{name}", lambda x: x * 2, mutates_args=(), schema=schema)
        if fake:
            made.register_fake(lambda x: fake(x))
        if backward:
            made.register_autograd(lambda ctx, grad: backward(grad))
        return made

    first, second, fakeless = op("first"), op("second"), op("fakeless", fake=None)
    wide = op("wide", lambda x: torch.empty_like(x, dtype=torch.float64))
    outer = op("outer", backward=fakeless)

    def both_without_backward(x, w):
        return second(first(w))

    def later_call_needs_gradients(x, w):
        return first(first(x) * w)

    def beside_a_wrong_fake(x, w):
        return wide(x), first(w)

    def backward_without_a_fake(x, w):
        return wide(x), outer(w)
"""


def checked(load, name, **options):
    inputs = torch.randn(4), torch.randn(4, requires_grad=True)
    return check(getattr(load(SOURCE), name), inputs, backends="aot_eager", **options)


def blamed(report):
    """For each finding: its rule, its op, and whether the backend's failure is put down to it."""
    return {(found.rule, (found.op or "").partition("::")[2], bool(found.backend)) for found in report.findings}


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("both_without_backward", {("missing-backward", "first", False), ("missing-backward", "second", True)}),
        ("later_call_needs_gradients", {("missing-backward", "first", True)}),
        ("beside_a_wrong_fake", {("fake-mismatch", "wide", False), ("missing-backward", "first", True)}),
        ("backward_without_a_fake", {("fake-mismatch", "wide", False), ("backend-failure", "", True)}),
    ],
)
def test_the_failure_goes_to_the_op_that_fails_alone(load, name, expected):
    assert blamed(checked(load, name)) == expected


def test_ignoring_the_cause_leaves_the_failure(load):
    report = checked(load, "later_call_needs_gradients", ignore="missing-backward")
    assert (report.passed, blamed(report)) == (False, {("backend-failure", "", True)})


def test_an_op_without_a_fake_does_not_pass_its_audit(load):
    probes = checked(load, "backward_without_a_fake").result.probes
    assert [run.status.value for name, run in probes.items() if name.endswith("::fakeless")] == ["fail"]


def test_a_kernel_that_serves_as_its_own_fake_gets_no_finding(load):
    module = load("""
        import torch
        torch.library.define("ops::top", "(Tensor x) -> Tensor")
        torch.library.impl("ops::top", "CompositeExplicitAutograd", lambda x: x[:2] * 2)
        top = getattr(torch.ops, __name__).top
    """)
    assert check(lambda x: module.top(x + 1), (torch.randn(4, 8),), backends="aot_eager").findings == ()


def test_autograd_is_known_to_follow_a_write_by_a_torch_operation(load):
    module = load("""
        import torch
        torch.library.define("ops::double_", "(Tensor(a!) x) -> Tensor(a!)")
        torch.library.impl("ops::double_", "CPU", lambda x: x.mul_(2))
        torch.library.impl("ops::double_", "Meta", lambda x: x)
        double_ = getattr(torch.ops, __name__).double_
    """)
    report = check(lambda x: module.double_(x + 1), (torch.randn(4, requires_grad=True),), backends="aot_eager")
    schema, backward = report.findings
    assert (schema.rule, backward.rule) == ("backend-failure", "missing-backward")
    assert "autograd follows the torch operations" in backward.evidence[1]
