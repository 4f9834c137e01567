"""Fixes hold on calls that differ from every example."""

import pytest
import torch

from compilecheck.fixing.reasons import Reason
from compilecheck.fixing.strategies import wrapping

from .. import warm
from .conftest import both_ways


def test_sizes_that_an_attribute_decides_follow_another_instance(fix):
    fixed = fix(
        """
        class Head(torch.nn.Module):
            def __init__(self, step=1):
                super().__init__()
                self.step = step

            def forward(self, x):
                out = x.new_empty(x.numel() // self.step)
                lib.scale(x.data_ptr(), out.data_ptr(), x.numel() // self.step, 2)
                return out

        def fn(x, step=1):
            y = Head(step)(x.contiguous())
            return y.sum() / len(y)
        """
    )
    fixed.holds((torch.randn(4, 8), 4))


@pytest.mark.parametrize(
    ("address", "example"),
    [("None if by is None else by.data_ptr()", "torch.randn(8)"), ("address(by)", "None")],
    ids=["given", "absent"],
)
def test_an_optional_tensor_may_be_given_or_not(fix, address, example):
    fixed = fix(
        f"""
        def address(tensor):
            return None if tensor is None else tensor.data_ptr()

        def fn(x, by):
            out = torch.empty_like(x)
            lib.shift(x.data_ptr(), {address}, out.data_ptr(), x.numel())
            return out * x

        def example_inputs():
            return torch.randn(8), {example}
        """
    )
    fixed.holds((torch.randn(5), None), (torch.randn(5), torch.randn(5)))


def test_a_variant_on_which_the_kernel_reads_past_an_input_is_no_part_of_the_proof(fix):
    fixed = fix(
        """
        def fn(x, by):
            out = torch.empty_like(x)
            lib.shift(x.data_ptr(), by.data_ptr(), out.data_ptr(), x.numel())
            return out * x

        def example_inputs():
            return torch.randn(8), torch.randn(8)
        """
    )
    # `x` and `by` grow together twice, and `by` grows alone once. Growing `x` alone is left out.
    assert "3 other shapes" in fixed.result.fix.proved[0]


_SCALED = """
def fn(x, by):
    out = torch.empty_like(x)
    lib.scale(x.data_ptr(), out.data_ptr(), x.numel(), by)
    return out + 1

def example_inputs():
    return torch.randn(8), {}
"""


def test_an_integer_may_be_a_float(fix):
    fix(_SCALED.format(6)).holds((torch.randn(8), 0.5), (torch.randn(8), 3))


@both_ways
def test_a_float_that_changes_does_not_recompile(fix, plain):
    more_than_the_limit = [(torch.randn(8), 0.5 + step / 20) for step in range(12)]
    fix(_SCALED.format(0.8), plain=plain).holds(*more_than_the_limit, (torch.randn(8), 3))


def test_labels_count_as_written_and_a_backward_may_still_save_them(fix):
    fixed = fix(
        """
        def fn(x, labels):
            counted, out, plain = labels != -100, x.new_empty(len(x)), x.detach()
            saved = x.gather(1, labels[:1, None])
            lib.pick(plain.data_ptr(), labels.data_ptr(), out.data_ptr(), *x.shape)
            return out * counted + saved[0]

        def example_inputs():
            return torch.randn(4, 8), torch.tensor([0, 3, 1, 2])
        """
    )
    module = fixed.holds((torch.randn(3, 5), torch.tensor([1, -100, -100])))
    module.fn(x := torch.randn(2, 3, requires_grad=True), torch.tensor([2, 0])).sum().backward()
    assert x.grad.tolist() == [[0, 0, 2], [0, 0, 0]]


_NEXT_TOKENS = """
TABLE = torch.arange(64.0).view(8, 8)

def fn(tokens):
    rows, labels, out = TABLE[tokens[:-1]], tokens[1:], torch.empty(len(tokens) - 1)
    lib.pick(rows.data_ptr(), labels.data_ptr(), out.data_ptr(), *rows.shape)
    return out

def example_inputs():
    return (torch.tensor([0, 3, 1, 2, 7]),)
"""


def test_labels_that_are_a_slice_of_a_dataset_stay_as_they_are(fix):
    original, fixed = fix(_NEXT_TOKENS).modules()
    compiled, dataset = torch.compile(fixed.fn, fullgraph=True), torch.arange(40) * 3 % 8
    for batch in (dataset[:5], dataset[11:20], dataset[30:34]):
        assert torch.equal(compiled(batch), original.fn(batch))
    assert torch.equal(dataset, torch.arange(40) * 3 % 8)


def test_plain_torch_declines_an_op_whose_write_inductor_would_misplace(fix):
    fix(_NEXT_TOKENS, plain=True, backends=("inductor",)).is_declined(Reason.NEW_FINDING)


@pytest.mark.skipif(torch.__version__ < "2.13", reason="a slice cannot end at a size that depends on the data")
def test_a_count_that_the_kernel_returns_is_no_constant(fix):
    fixed = fix(
        """
        def fn(ids):
            out = torch.empty_like(ids)
            kept = lib.without(ids.data_ptr(), out.data_ptr(), ids.numel(), 50256)
            return out[:kept].sum() / kept

        def example_inputs():
            return (torch.arange(1, 9),)
        """
    )
    fixed.holds((torch.tensor([4, 50256, 2, 50256]),))


def test_a_result_that_differs_from_a_fitted_fake_raises_by_name(fix, monkeypatch):
    fixed = fix("\ndef fn(x):\n    return vendor.limited(x).mean(0)\n")
    module = fixed.holds()
    monkeypatch.setattr(module.vendor, "LIMIT", 2)
    x = torch.randn(6, 20)
    torch.testing.assert_close(module.fn(x), 2 * x[:2].mean(0))
    with pytest.raises(RuntimeError, match=r"::limited returned \[\(\[2, 20\].* its fake returned \[\(\[6, 20\]"):
        torch.compile(module.fn, fullgraph=True, backend="aot_eager")(x)


def test_an_input_may_be_returned_as_it_is(fix):
    x = torch.full((2, 3), 77.0)
    module = fix("\ndef fn(x):\n    return vendor.without_nan(x)\n").holds((x,))
    assert module.fn(x) is x


_RUN_WITH_CACHES = """
import sys, torch
module = __import__(sys.argv[1])
x = torch.ones(4, 8)
sys.exit(not torch.allclose(torch.compile(module.fn, fullgraph=True)(x), module.fn(x)))
"""


@both_ways
def test_a_declared_write_takes_effect_on_a_warm_cache(fix, plain, site, monkeypatch):
    source = """
        @torch.library.custom_op("ops::accumulate", mutates_args=())
        def accumulate(x: torch.Tensor, total: torch.Tensor) -> None:
            total.numpy()[...] += x.numpy()

        def fn(x):
            total = x.clone()
            accumulate(x, total)
            return total
        """
    path = fix(source, write=False).path
    monkeypatch.setenv("PYTHONPATH", str(site))
    monkeypatch.chdir(path.parent)

    def is_right():
        return not warm.python("-c", _RUN_WITH_CACHES, path.stem).returncode

    assert not is_right()
    assert ("compilecheck" in fix(path, plain=plain).code) != plain
    assert is_right()


def test_a_fault_of_our_own_is_an_internal_error(fix, monkeypatch):
    monkeypatch.setattr(wrapping, "OpWriter", None)
    fixed = fix("\ndef fn(x):\n    return vendor.scaled(x)\n", may_fail=True)
    assert (fixed.result.outcome.value, fixed.result.outcome.exit_status) == ("internal-error", 2)
    assert fixed.path.read_bytes() == fixed.before
