"""What an op reads or writes besides its tensors, and only sometimes."""

import pytest
import torch

from compilecheck.fixing.reasons import Reason


def test_a_flag_that_no_trial_raises_is_declared(fix):
    fixed = fix(
        """
        def copy(x, flag, limit):
            out = torch.empty_like(x)
            lib.flagging(x.data_ptr(), out.data_ptr(), flag.data_ptr(), x.numel(), limit)
            return out

        def fn(x):
            flag = torch.zeros(1)
            return copy(x, flag, 77.0) * (1 - flag)
        """
    )
    fixed.holds((torch.full((3,), 77.0),))
    assert "No call read or wrote `flag`" in fixed.report
    original, module = fixed.modules()
    model, x = type("Model", (torch.nn.Module,), {"forward": lambda self, x: module.fn(x)})(), torch.full((3,), 77.0)
    assert torch.equal(torch.export.export(model, (x,), strict=False).module()(x), original.fn(x))


def test_a_setting_that_a_context_manager_changes_becomes_an_argument(fix):
    fixed = fix(
        """
        import contextlib

        class Settings:
            def __init__(self):
                self.gain = 1.0

        STATE = Settings()

        @contextlib.contextmanager
        def louder():
            before, STATE.gain = STATE.gain, 4.0
            yield
            STATE.gain = before

        def scale(x):
            out = torch.empty_like(x)
            lib.scale(x.data_ptr(), out.data_ptr(), x.numel(), STATE.gain)
            return out

        def fn(x, loud=False):
            with louder() if loud else contextlib.nullcontext():
                return scale(x)
        """
    )
    fixed.holds((torch.ones(3), True), (torch.ones(3), False))


def test_a_random_draw_stays_outside_the_op_and_an_integer_may_be_a_float(fix):
    fixed = fix(
        """
        import random

        def noisy(x, training, by=1):
            out = torch.empty_like(x)
            by = random.randint(2, 99) if training else by
            lib.scale(x.data_ptr(), out.data_ptr(), x.numel(), by)
            return out

        def fn(x):
            return noisy(x, False) + 1
        """
    )
    module = fixed.holds()
    assert "random.randint" in fixed.code.partition("def noisy")[2].partition("def fn")[0]
    assert module.noisy(torch.ones(1), False, 0.5).item() == 0.5


def test_a_stored_address_and_a_handler_are_named(fix):
    fixed = fix(
        """
        TABLE = torch.arange(32.0)
        ADDRESS = TABLE.data_ptr()

        def fn(x):
            y = x.flatten()[:32].sin()
            try:
                lib.add(ADDRESS, y.data_ptr(), y.numel())
            except OSError:
                y = y + TABLE
            return y * 2
        """
    )
    assert "not proved: code that changes `TABLE`" in fixed.report
    assert "no longer reaches the `except` in `fn`" in fixed.report


@pytest.mark.parametrize(
    ("table", "address", "write"),
    [
        ("torch.ones(32)", "data_ptr()", "TABLE.add_(1)"),
        ("numpy.ones(32, 'float32')", "ctypes.data", "TABLE[:] += 1"),
    ],
)
def test_a_kernel_that_reads_a_stored_address_is_left_if_some_branch_writes_there(fix, table, address, write):
    fixed = fix(
        f"""
        import numpy

        TABLE = {table}
        ADDRESS = TABLE.{address}

        def add(x):
            y = x.flatten()[:32].sin()
            lib.add(ADDRESS, y.data_ptr(), y.numel())
            return y

        def fn(x, bump=False):
            before = add(x)
            if bump:
                {write}
            return before + add(x)
        """
    )
    fixed.is_declined(Reason.HIDDEN_READ)


def test_a_kernel_that_refuses_other_values_at_a_stored_address_has_read_them(fix):
    fixed = fix(
        """
        import ctypes

        TABLE = torch.ones(32)
        ADDRESS = TABLE.data_ptr()

        def add(x):
            y = x.flatten()[:32].sin()
            lib.add(ADDRESS, y.data_ptr(), y.numel())
            if ctypes.c_float.from_address(ADDRESS).value > 1:
                raise ValueError("the table holds probabilities")
            return y

        def fn(x, decay=False):
            before = add(x)
            if decay:
                TABLE.mul_(0.5)
            return before + add(x)
        """
    )
    fixed.is_declined(Reason.HIDDEN_READ)


def test_an_autotuner_keeps_its_timings(fix):
    fixed = fix(
        """
        import time

        def best():
            times = {}
            for block in (32, 64):
                began = time.perf_counter()
                times[block] = time.perf_counter() - began
            return len(times)

        def fn(x):
            return x * best()
        """
    )
    fixed.is_declined(Reason.AFFECTS_RESULT)


def test_a_limit_above_every_size_that_is_tried_is_still_learned(fix):
    fixed = fix(
        """
        def fn(x, most):
            return vendor.first(x, most) + 1

        def example_inputs():
            return torch.randn(4, 8), 30_000
        """
    )
    fixed.holds((torch.randn(9, 2), 5), (torch.randn(3, 2), 5))


def test_an_attribute_that_is_set_just_before_the_launch_is_passed(fix):
    fixed = fix(
        """
        class Scaler(torch.nn.Module):
            def forward(self, x):
                self.count = x.numel()
                y = x.sin()
                self.kernel(x.data_ptr(), y.data_ptr(), self.count)
                return y

        fn = Scaler()
        fn.kernel = lib.add
        """
    )
    fixed.holds()
