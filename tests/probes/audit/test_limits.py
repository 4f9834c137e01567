"""How much is audited, what is left alone, and what is listed as not checked."""

import os
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from torch import Tensor

from compilecheck import check
from compilecheck.commands import live_audit

from ... import warm
from ...support import ROOT
from . import faulty, kernels
from .kit import floats, fresh, op, with_backward

pytestmark = pytest.mark.fork

CALLS = []


@op()
def _counted(x: Tensor, number: int = 0) -> Tensor:
    CALLS.append(number)
    return x.contiguous() + 1


def gaps(report):
    return {gap.what: gap.reason for gap in report.result.not_checked}


def extra_calls(target):
    """How many more calls the audit makes than one for each run of the target."""
    runs = []

    def counting(x):
        runs.append(len(CALLS))
        target(x)
        torch._dynamo.graph_break()  # so that nothing is compiled, which would take long

    CALLS.clear()
    report = check(counting, (floats(2),), backends="eager")
    return len(CALLS), len(runs), report


@op()
def _doubled(x: Tensor) -> Tensor:
    return x.contiguous() * 2


def _without_the_last_element(grad, x):
    return (grad * 2).flatten().index_fill(0, torch.tensor(x.numel() - 1), 0).view(x.shape)


with_backward(_doubled, _without_the_last_element)


def test_a_gradient_that_is_wrong_in_one_element_does_not_pass_in_silence():
    report = check(_doubled, (floats(4, 8).requires_grad_(),), backends="eager")
    assert "disagrees" in gaps(report)["the backward of `test_limits::_doubled`"]


def test_a_repeated_call_is_audited_once():
    def repeated(times):
        calls, runs, _ = extra_calls(lambda x: [_counted(x) for _ in range(times)])
        return calls - runs * times

    assert 0 < repeated(8) == repeated(1)  # with more repeats, a variation ends early


def test_distinct_calls_are_audited_up_to_a_cap():
    *_, report = extra_calls(lambda x: [_counted(x.repeat(size)) for size in range(1, 18)])
    assert "16 distinct calls" in gaps(report)["further calls of `test_limits::_counted`"]


def test_numbers_that_keep_changing_do_not_use_up_the_cap():
    def target(x):
        for position in range(20):
            _counted(x, position)
        return faulty._sign_bits(x)

    assert [finding.rule for finding in check(target, (floats(2),), backends="eager").findings] == ["fake-mismatch"]


def test_quick_skips_the_audit_and_says_so():
    report = check(faulty.reused_output, faulty.reused_output.inputs(), backends="eager", quick=True)
    assert (report.findings, report.result.probes) == ((), {})
    assert "a quick check skips the audit" in gaps(report).values()


def test_without_a_gpu_streams_are_not_checked():
    report = check(lambda x: _counted(x), (floats(2),), backends="eager")
    assert "streams and CUDA graphs" in gaps(report)
    assert report.result.probes["test_limits::_counted"].status.value == "pass"
    assert "streams and CUDA graphs" not in gaps(check(torch.sin, (floats(2),), backends="eager"))


@op()
def _fragile(x: Tensor) -> Tensor:
    if x.shape[-1] == 17:
        os.abort()
    return x.contiguous() + 1 if len(x) != 5 else fresh(x)


@pytest.mark.skipif(torch.cuda.is_available(), reason="`check` cannot fork once CUDA has started")
def test_a_crash_on_another_shape_ends_only_that_trial():
    report = check(lambda x: _fragile(x), (floats(4, 16),), backends="eager")
    assert gaps(report)["the kernels with `x` as f32[4,17]"] == "the process was killed by SIGABRT"
    assert [finding.rule for finding in report.findings] == ["uninitialized-output"]


@op()
def _all_reduce(x: Tensor) -> Tensor:
    CALLS.append("reached")
    dist.all_reduce(out := x.clone())
    CALLS.append("sent")
    return out


def test_an_op_that_communicates_is_left_alone(tmp_path):
    dist.init_process_group("gloo", store=dist.FileStore(str(tmp_path / "store"), 1), rank=0, world_size=1)
    try:
        CALLS.clear()
        report = check(lambda x: _counted(_all_reduce(x)), (floats(2),), backends="eager")
    finally:
        dist.destroy_process_group()
    assert gaps(report)["`test_limits::_all_reduce`"] == "it communicates with other ranks"
    assert CALLS.count("reached") == CALLS.count("sent") + 1
    assert list(report.result.probes) == ["test_limits::_counted"]


def test_memory_from_elsewhere_is_not_checked():
    report = check(lambda x: faulty._opaque_sine(x), (floats(2),), backends="eager")
    assert "unwritten or overrun outputs of `faulty::_opaque_sine`" in gaps(report)


def test_large_inputs_are_cut_down_before_they_are_varied():
    report = check(faulty.fake_that_keeps_the_layout, (torch.ones(8192, 1024),), backends="eager")
    assert "`x` as f32[4096,1024] and `x` transposed" in report.findings[0].evidence[0]


def test_inference_mode_and_composite_ops():
    torch.library.define("test_limits::composite", "(Tensor x) -> Tensor")
    torch.library.impl("test_limits::composite", "CompositeImplicitAutograd", lambda x: faulty._pooled(x) + 1)
    with torch.inference_mode():
        report = check(lambda x: torch.ops.test_limits.composite(x), (floats(3),), backends="eager")
    assert [finding.message for finding in report.findings] == [
        "`faulty::_pooled` returns the same memory on each call"
    ]


def test_the_callers_tensors_and_random_numbers_are_left_alone():
    x, mean = floats(4, 16), torch.zeros(())
    state = torch.get_rng_state()
    assert not check(lambda x: faulty._centre(x + torch.rand(()), mean, True), (x,), backends="eager")
    assert torch.equal(x, floats(4, 16))
    assert mean == 0
    assert torch.equal(state, torch.get_rng_state())


def test_every_op_that_ships_with_torch_is_known_as_such():
    program = """
import torch, torch._inductor.compile_fx, torch._inductor.lowering, torch.distributed.fsdp, torch.distributed.tensor
import torch.export, torch.nn.attention.flex_attention
from compilecheck._torch.custom_ops import foreign_ops
print(foreign_ops())
"""
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout == "[]\n"


def test_gradients_beyond_the_caps_are_listed_as_not_checked(load):
    module = load(
        """
        import torch

        @torch.library.custom_op("ops::total", mutates_args=())
        def total(parts: list[torch.Tensor]) -> torch.Tensor:
            return torch.stack(parts).sum(0)

        total.register_fake(lambda parts: torch.empty_like(parts[0]))
        total.register_autograd(lambda ctx, grad: ([grad] * 7,))

        def fn(x):
            return sum(total([x[:size] * k for k in range(7)]).sum() for size in (1, 2, 3))
        """
    )
    report = check(module.fn, (torch.randn(4, requires_grad=True),), backends=["eager"])
    reasons = {gap.reason for gap in report.result.not_checked}
    assert {"only 6 arguments are differentiated", "only 2 distinct calls are differentiated"} <= reasons


def test_without_a_fork_the_risky_trials_run_in_a_new_process(monkeypatch):
    monkeypatch.setattr(live_audit, "survives_fork", lambda: False)
    report = check(kernels.out_of_bounds_write, torch.randn(4, 8), backends="eager")
    assert "out-of-bounds-write" in [finding.rule for finding in report.findings]
    report = check(lambda x: kernels.out_of_bounds_write(x), torch.randn(4, 8), backends="eager")
    assert "they need a process of their own, as `trace` has" in gaps(report).values()


TWO_RANKS = """
import os, sys, torch, compilecheck
import torch.distributed as dist
from tests.probes.audit import kernels

rank = int(bool(child := os.fork()))
dist.init_process_group("gloo", f"file://{sys.argv[1]}", rank=rank, world_size=2)

def fn(x):
    dist.all_reduce(total := x.detach().sum())
    return kernels.WrongFactor.apply(x) * total

report = compilecheck.check(fn, torch.randn(4 + rank, 8, requires_grad=True), backends="eager")
print("wrong-gradient" in [finding.rule for finding in report.findings], flush=True)
dist.destroy_process_group()
sys.exit(child and os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
"""


def test_each_of_two_ranks_audits_its_kernels(tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    done = warm.python("-c", TWO_RANKS, tmp_path / "store")
    assert done.stdout.replace("\n", "") == "TrueTrue", done.stderr  # the lines of the ranks may interleave


@op()
def _refuses_nan_in_new_memory(x: Tensor) -> Tensor:
    out = torch.empty_like(x)
    if out.numpy().tobytes() == b"\xff" * out.nbytes:
        raise ValueError("the workspace is not clean")
    return out.copy_(x)


def test_a_kernel_that_refuses_filled_memory_is_not_checked_for_unwritten_elements():
    report = check(lambda x: _refuses_nan_in_new_memory(x), (floats(8),), backends="eager")
    assert "NaN" in gaps(report)["what `test_limits::_refuses_nan_in_new_memory` leaves unwritten"]


class _RefusesToBeWatched(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return _counted(x)

    @staticmethod
    def backward(ctx, grad):
        if not torch.compiler.is_compiling() or not torch._C._len_torch_dispatch_stack():
            return grad
        raise ValueError("a mode is active")


def test_a_backward_that_raises_only_in_the_audit_is_listed():
    def target(x):
        torch._dynamo.graph_break()
        return _RefusesToBeWatched.apply(x)

    report = check(target, (floats(8, grad=True),), backends="eager")
    listed = [gap.reason for gap in report.result.not_checked if gap.what == "the rest of the backward's kernels"]
    assert "the backward raises ValueError: a mode is active" in listed
