import pytest
import torch

from compilecheck.fixing.reasons import Reason

from .conftest import both_ways


def test_only_the_launch_becomes_an_op_and_a_second_run_changes_nothing(fix):
    fixed = fix(
        '''
        def double(x, by=2.0):
            """Stays first."""
            out = torch.empty_like(x)  # stays too
            lib.scale(x.data_ptr(), out.data_ptr(), x.numel(), by)
            return out

        def fn(x):
            return double(x.sin()) + 1
        ''',
        backends=("eager", "aot_eager", "inductor"),
    )
    module = fixed.holds()
    assert 'def double(x, by=2.0):\n    """Stays first."""\n    out = torch.empty_like(x)  # stays too\n' in fixed.code
    assert "fake" not in fixed.code
    assert "never writes `x`: it is assumed" in fixed.report
    assert "The changed code imports compilecheck" in fixed.report
    x = torch.randn(8, 6)[:, ::2]
    assert torch.equal(module.double(x), x * 2)
    with pytest.raises(TypeError, match=r"::scale reads x as torch.float32, but got torch.float64"):
        module.double(x.double())
    again = fix(fixed.path)
    assert (again.result.fix.diff, again.result.outcome.value, again.code) == ("", "pass", again.before.decode())


@both_ways
def test_torch_operations_around_a_launch_stay_outside(fix, plain):
    fixed = fix(
        """
        def fn(x):
            n = x.numel()
            total = x.cos()
            source = x.sin()
            address = source.data_ptr()
            lib.add(address, total.data_ptr(), n)
            return total * 3
        """,
        plain=plain,
    )
    fixed.holds((torch.randn(4, 8),), (torch.randn(5, 3).T,))
    body = fixed.code.partition("def fn")[2]
    assert all(part in body for part in (".cos()", ".sin()", "* 3"))
    assert 'mutates_args=("total",)' in fixed.code
    assert ("compilecheck" in fixed.code) != plain
    assert "is called once compiled and once uncompiled" in fixed.report


def test_a_write_that_the_example_does_not_trigger_is_found(fix):
    fixed = fix("def fn(x):\n    lib.clip(x.data_ptr(), x.numel())\n    return x + 1\n".join(("\n", "")))
    fixed.holds((torch.full((2, 3), 500.0),))


def test_a_status_check_and_a_lock_move_into_the_op(fix):
    fixed = fix(
        """
        import threading

        GUARD = threading.Lock()

        def fn(x):
            x = x.exp()
            out = torch.empty_like(x)
            with GUARD:
                status = lib.failing(x.data_ptr(), out.data_ptr(), x.numel())
            if status:
                raise RuntimeError(f"failed with {status}")
            return out.tanh()
        """
    )
    fixed.holds()
    op, _, caller = fixed.code.partition("def fn")
    assert ("with GUARD:" in op, "raise RuntimeError" in op, "GUARD" in caller) == (True, True, False)


def test_acquire_and_release_stay_around_the_launch(fix):
    fixed = fix(
        """
        import threading

        GUARD = threading.Lock()

        def fn(x):
            y = x.exp()
            GUARD.acquire()
            try:
                lib.add(x.data_ptr(), y.data_ptr(), x.numel())
            finally:
                GUARD.release()
            return y.tanh()
        """
    )
    fixed.holds()
    op = fixed.code.partition("def fn")[0]
    assert op.index(".acquire") < op.index("lib.add") < op.index(".release")


@both_ways
def test_a_module_with_a_handle_and_parameters(fix, plain):
    if plain and torch.__version__ < "2.13":
        pytest.skip("`assume_constant_result` takes no object")
    fixed = fix(
        """
        class Layer(torch.nn.Module):
            def __init__(self, by):
                super().__init__()
                self.by, self.kernel = by, lib.scale
                self.gain = torch.nn.Parameter(torch.randn(()))
                self.register_buffer("table", torch.randn(3))

            def forward(self, x):
                out = torch.empty(3)
                self.kernel(self.table.data_ptr(), out.data_ptr(), 3, self.by)
                return x * self.gain + out.sum()

        fn = torch.nn.Sequential(Layer(2.0), Layer(5.0))
        """,
        plain=plain,
    )
    fixed.holds()


def test_a_kernel_that_passed_no_gradient_still_passes_none(fix):
    fixed = fix(
        """
        def fn(x):
            return x * vendor.scaled(x.sin())

        def example_inputs():
            return (torch.randn(4, 8, requires_grad=True),)
        """
    )
    fixed.holds((torch.randn(3, 5, requires_grad=True),))
    assert "never passed a gradient" in fixed.report


def test_an_autograd_function_keeps_its_gradients(fix):
    fixed = fix(
        """
        class Scale(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x, by):
                ctx.by = by
                return vendor.scaled(x, by)

            @staticmethod
            def backward(ctx, grad):
                return vendor.scaled(grad, ctx.by), None

        def fn(x):
            return Scale.apply(x.sin(), 3.0).cos()

        def example_inputs():
            return (torch.randn(4, 8, requires_grad=True),)
        """
    )
    fixed.holds((torch.randn(3, 5, requires_grad=True),))


def test_gradients_through_foreign_code_are_not_cut(fix):
    source = "\ndef fn(x):\n    return vendor.differentiable(x)\n"
    with_gradients = "\ndef example_inputs():\n    return (torch.randn(4, requires_grad=True),)\n"
    fix(source + with_gradients).is_declined(Reason.HAS_GRADIENTS)
    module = fix(source).holds()
    module.fn(x := torch.full((2,), 3.0, requires_grad=True)).sum().backward()
    assert x.grad.tolist() == [6, 6]


def test_an_installed_package_is_wrapped_where_it_is_called(fix, site):
    installed = (site / "vendor.py").read_bytes()
    fixed = fix(
        """
        def fn(a, b):
            return vendor.matmul(a.relu(), b).sum(0)

        def example_inputs():
            return torch.randn(8, 8), torch.randn(8, 8)
        """
    )
    fixed.holds((torch.randn(3, 5), torch.randn(5, 7)), (torch.randn(2, 9), torch.randn(9, 4)))
    assert (site / "vendor.py").read_bytes() == installed


def test_a_target_that_is_installed_itself_is_not_edited(fix, site):
    fix(site / "vendor.py", target="whole_model").is_declined(Reason.INSTALLED)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("y, norms = vendor.with_norms(x)\n    return y / norms[..., None]", "tuple[torch.Tensor, torch.Tensor]"),
        ("return vendor.joined(x.sin().split(2)) + 1", "list[torch.Tensor]"),
        ("return torch.stack([vendor.scaled(row) for row in x[:2]])", "(row) for row"),
        ("y = x + 1\n    return vendor.scale_(y, 3.0) + y", 'returns="y"'),
        ("first = vendor.into_own_buffer(x) + 1\n    return first * vendor.scaled(x)", "shared=[results[0]]"),
    ],
    ids=["several outputs", "list", "comprehension", "returned input", "reused buffer"],
)
def test_forms_of_call(fix, body, expected):
    fixed = fix(f"\ndef fn(x):\n    {body}\n")
    fixed.holds()
    assert expected in fixed.code


@pytest.mark.skipif(torch.__version__ < "2.9", reason="fullgraph does not capture such ops by itself")
def test_a_size_that_depends_on_the_data_is_unbacked(fix):
    fixed = fix("\ndef fn(x):\n    return vendor.positives(x.sin()).sum()\n")
    fixed.holds()
    assert "new_dynamic_size()" in fixed.code


def test_what_could_not_be_confirmed_is_checked(fix):
    fixed = fix(
        """
        def fn(x, mode):
            return vendor.reduced(x, mode) + 1

        def example_inputs():
            return torch.randn(4, 8), "sum"
        """
    )
    module = fixed.holds((torch.randn(5, 3), "sum"))
    assert module.fn(torch.ones(2, 2), "running").shape == (2, 2)
    with pytest.raises(Exception, match="confirmed only for mode == "):
        torch.compile(module.fn, fullgraph=True, backend="aot_eager")(torch.ones(2, 2), "running")


def test_a_tail_that_the_kernel_skips_is_reported_and_refused(fix):
    fixed = fix(
        """
        def fn(x):
            out = torch.empty_like(x)
            lib.by_fours(x.data_ptr(), out.data_ptr(), x.numel())
            return out + 1

        def example_inputs():
            return (torch.randn(16),)
        """
    )
    module = fixed.holds((torch.randn(4),), (torch.randn(36),))
    assert "already gave garbage" in fixed.report
    with pytest.raises(RuntimeError, match="% 4 == 0"):
        module.fn(torch.randn(6))


def test_strides_that_the_caller_passes_stay_true(fix):
    fixed = fix(
        """
        def launch(x, out, step):
            lib.row_sums(x.data_ptr(), out.data_ptr(), *x.shape, step)

        def fn(x):
            out = x.new_empty(len(x))
            launch(x, out, x.stride(0))
            return out + 1
        """
    )
    _, module = fixed.modules()
    x = torch.randn(5, 12)[:, :7]
    torch.testing.assert_close(torch.compile(module.fn, fullgraph=True, backend="aot_eager")(x), x.sum(1) + 1)


def test_without_a_visible_write_every_tensor_is_declared(fix):
    fixed = fix(
        """
        def fn(x):
            y, out = x.sin(), torch.zeros_like(x)
            lib.nothing(y.data_ptr(), out.data_ptr(), x.numel())
            return out + 1
        """
    )
    fixed.holds()
    assert 'mutates_args=("y", "out")' in fixed.code
    assert "No write was seen" in fixed.report


def test_a_write_to_a_tensor_that_the_op_would_not_get_is_not_hidden(fix):
    fixed = fix(
        """
        TOTAL = torch.zeros(32)

        def accumulate(address):
            lib.add(address, TOTAL.data_ptr(), 32)

        def fn(x):
            accumulate(x.data_ptr())
            return TOTAL * 2
        """
    )
    fixed.is_declined(Reason.HIDDEN_WRITE)


@pytest.mark.parametrize(
    "definition",
    [
        "@torch.compiler.disable\ndef launch(x):\n    return vendor.scaled(x)",
        "def plain(x):\n    return vendor.scaled(x)\nlaunch = torch.compiler.disable(plain)",
        "class Holder:\n    @torch._dynamo.disable()\n    def run(self, x):\n        return vendor.scaled(x).cos()\n"
        "launch = Holder().run",
    ],
    ids=["decorator", "call", "method"],
)
def test_disable_gives_way_to_an_op(fix, definition):
    fixed = fix(f"\n{definition}\n\ndef fn(x):\n    return launch(x.sin()) + 1\n")
    fixed.holds()
    assert "disable" not in fixed.code


def test_a_branch_on_data_is_left_and_the_rest_is_fixed(fix):
    fixed = fix(
        """
        def fn(x):
            y = vendor.scaled(x)
            if y.sum() > 0:
                return y + 1
            return y - 1
        """
    )
    made = fixed.result.fix
    assert (fixed.result.outcome.value, made.written, made.complete) == ("findings", True, False)
    assert [finding.rule for finding in fixed.result.findings] == ["data-dependent"]
    assert "    if y.sum() > 0:\n" in fixed.code
    assert "torch.cond" in fixed.report
    original, module = fixed.modules()
    assert torch.equal(module.fn(x := torch.randn(3)), original.fn(x))


def test_a_branch_that_no_example_takes_is_left_as_it_is(fix):
    fixed = fix(
        """
        def launch(x, out, total=None):
            lib.scale(x.data_ptr(), out.data_ptr(), x.numel(), 2)
            if total is not None:
                lib.add(x.data_ptr(), total.data_ptr(), x.numel())

        def fn(x, total=None):
            out = torch.empty_like(x)
            launch(x, out, total)
            return out
        """
    )
    module, total = fixed.holds(), torch.ones(2)
    torch.compile(module.fn, backend="aot_eager")(torch.ones(2), total)
    assert total.tolist() == [2, 2]


def test_inputs_that_no_seed_repeats_are_still_compared(fix):
    fixed = fix(
        """
        import os

        GAINS = torch.tensor(list(os.urandom(8)), dtype=torch.float32)

        def fn(x):
            return vendor.scaled(x) * GAINS

        def example_inputs():
            return (torch.tensor(list(os.urandom(8)), dtype=torch.float32),)
        """
    )
    assert fixed.result.fix.complete
