import pytest
import torch

from .conftest import both_ways

_SUMS = """
@torch.library.custom_op("ops::sums", mutates_args=())
def sums(x: torch.Tensor, keep: bool = False) -> torch.Tensor:
    return x.sum(0).double()

{fake}
def fn(x):
    return sums(x) + 1
"""


@pytest.mark.parametrize(
    "fake",
    [
        "",
        "@sums.register_fake\ndef _(t, keep=False):\n    return t.new_empty(8, dtype=torch.float64)\n",
        "@sums.register_fake\ndef _(x, keep=False):\n    return torch.tensor(x.tolist()[0])\n",
        "sums.register_fake(lambda x, keep=False: x.new_empty(x.shape[1]))\n",
    ],
    ids=["missing", "right for the example only", "reads data", "lambda with the wrong dtype"],
)
def test_a_fake_is_added_or_corrected(fix, fake):
    fixed = fix(_SUMS.format(fake=fake))
    module = fixed.holds()
    torch.library.opcheck(module.sums, (torch.randn(3, 11),))
    assert fixed.code.count("register_fake") == 1


def test_an_op_with_a_schema_gets_its_fake_its_write_and_its_layout(fix):
    fixed = fix(
        """
        LIBRARY = torch.library.Library("ops", "FRAGMENT")
        LIBRARY.define("add_into(Tensor x, Tensor total) -> Tensor")

        def kernel(source, into):
            lib.add(source.data_ptr(), into.data_ptr(), source.numel())
            return into.sum()

        LIBRARY.impl("add_into", kernel, "CPU")

        def fn(x):
            total = x.cos()
            return torch.ops.ops.add_into(x, total) + total
        """
    )
    fixed.holds((torch.randn(3, 5),))
    assert "Tensor x, Tensor(a!) total" in fixed.code


def test_mutates_args_is_corrected(fix):
    fixed = fix(
        """
        @torch.library.custom_op("ops::accumulate", mutates_args=())
        def accumulate(x: torch.Tensor, total: torch.Tensor) -> None:
            total.numpy()[...] += x.numpy()

        def fn(x):
            total = x.cos()
            accumulate(x, total)
            return total * 2
        """
    )
    fixed.holds()
    assert 'mutates_args=("total",)' in fixed.code


@both_ways
def test_a_kernel_that_ignores_strides_gets_its_layout_and_the_fake_follows(fix, plain):
    fixed = fix(
        """
        @torch.library.custom_op("ops::double", mutates_args=())
        def double(x: torch.Tensor) -> torch.Tensor:
            out = torch.empty_like(x)
            lib.scale(x.data_ptr(), out.data_ptr(), x.numel(), 2)
            return out

        @double.register_fake
        def _(x):
            return torch.empty_like(x)

        def fn(x):
            return double(x) + 1
        """,
        plain=plain,
    )
    module = fixed.holds()
    torch.library.opcheck(module.double, (x := torch.randn(6, 8)[:, ::2].T,))
    assert torch.equal(module.double(x), 2 * x)


def test_a_fake_gets_the_ops_default_and_keeps_its_body(fix):
    fake = "@sums.register_fake\ndef _(t, keep: bool):\n    return t.new_empty(t.shape[1:], dtype=torch.float64)\n"
    fixed = fix(_SUMS.format(fake=fake))
    fixed.holds()
    assert fixed.code == fixed.before.decode().replace("keep: bool)", "keep: bool = False)")


def test_an_int_that_keeps_changing_becomes_symbolic(fix):
    fixed = fix(
        """
        LIBRARY = torch.library.Library("ops", "FRAGMENT")
        LIBRARY.define("shift(Tensor x, int step, int fixed) -> Tensor")
        LIBRARY.impl("shift", lambda x, step, fixed: x + step + fixed, "CPU")
        torch.library.register_fake("ops::shift", lambda x, step, fixed: torch.empty_like(x))

        def fn(x, step):
            return torch.ops.ops.shift(x, step, 1)

        def example_calls():
            return [(torch.ones(4), step) for step in range(2, 14)]
        """
    )
    fixed.holds(*[(torch.ones(3), step) for step in range(20, 32)])
    assert "shift(Tensor x, SymInt step, int fixed)" in fixed.code
