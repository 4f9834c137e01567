"""An op writes the part of a tensor that it is given, wherever that part starts in its storage."""

import pytest
import torch

import compilecheck

from .support import MAKERS, compiled, fresh_name

WRITTEN = {
    "last row": lambda x, computed: computed[-1],
    "last column": lambda x, computed: computed[:, -1],
    "row without its version": lambda x, computed: computed[-1].data,
    "tail of the input": lambda x, computed: x[1:],
    "tail without its version": lambda x, computed: x[1:].data,
    "copy of the input": lambda x, computed: x.clone(),
    "copy of a slice": lambda x, computed: x[1:].clone(),
}


def target_for(maker, parts):
    @MAKERS[maker](fresh_name(), mutates_args=("x",))
    def increment(x: torch.Tensor) -> None:
        x.add_(1)

    def fn(*inputs):
        results = []
        for x, part in zip(inputs, parts, strict=True):
            computed = x.sin()
            written = part(x, computed)
            increment(written)
            results += [computed, written * 2]
        return results

    return fn


@pytest.mark.parametrize("dynamic", [False, True])
def test_views_and_copies_of_an_input_that_is_a_slice(dynamic):
    fn = target_for("ours", tuple(WRITTEN.values()))

    def outcome(function):
        datasets = [torch.arange(80.0) for _ in WRITTEN]
        return function(*(data[16:56].view(5, 8) for data in datasets)), datasets

    torch.testing.assert_close(outcome(compiled(fn, dynamic=dynamic)), outcome(fn))


def test_a_fault_that_needs_slices_as_inputs_is_a_warning():
    fn = target_for("torch", (WRITTEN["tail of the input"],))
    (finding,) = compilecheck.check(fn, (torch.randn(5, 8),), backends=["inductor"]).findings
    assert (finding.rule, finding.severity.value) == ("wrong-result", "warning")
    assert "`compilecheck.custom_op`" in finding.remedy
    assert finding.location.source.strip() == "increment(written)"


@torch.library.custom_op("written_views::increment_counts", mutates_args=("x",))
def increment_counts(x: torch.Tensor) -> None:
    x.add_(1)


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, counts):
        increment_counts(counts)
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        return grad * 2, None


def test_a_view_that_an_autograd_function_writes_is_tried_with_symbolic_sizes():
    def fn(x):
        counts = x.detach().sin()
        return Scale.apply(x, counts[-1]), counts * 2

    (finding,) = compilecheck.check(fn, (torch.randn(5, 8, requires_grad=True),), backends=["inductor"]).findings
    assert (finding.rule, finding.location.source.strip()) == ("wrong-result", "increment_counts(counts)")
