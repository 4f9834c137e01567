"""Compiled against uncompiled: what is reported, and what must not be."""

import itertools

import numpy as np
import pytest
import torch
from torch import nn

from compilecheck import check

CHEAP = ["eager", "aot_eager"]


def statuses(report):
    return [backend.status.value for backend in report.result.backends.values()]


def assert_quiet(report):
    assert (report.passed, report.findings) == (True, ()), report.to_text(verbose=True)


def test_a_model_passes_forward_and_backward_under_every_backend():
    torch.manual_seed(0)
    # Before a batch norm, a bias has a gradient of pure rounding noise, which cannot be compared.
    model = nn.Sequential(nn.Linear(8, 8, bias=False), nn.BatchNorm1d(8), nn.Dropout(), nn.GELU())
    report = check(model, (torch.randn(4, 8),))
    assert_quiet(report)
    assert all(backend.backward and backend.compared for backend in report.result.backends.values())


def test_low_precision_inside_a_float32_function_is_no_alarm():
    assert_quiet(check(lambda x: ((x.bfloat16() * 1.37 + 3) * x.bfloat16()).float(), (torch.randn(64),)))


def test_a_step_that_rounding_can_flip_is_no_alarm():
    report = check(
        lambda x: ((x * 1.37 + 3) * 9.1).floor().long(), (torch.randn(4096).bfloat16(),), backends="inductor"
    )
    assert_quiet(report)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x.log(),
        lambda x: x / 0,
        lambda x: {"a": [x + 1, None], "n": 3, "s": "text"},
        lambda x: x.mul_(2),
        lambda x: torch.complex(x, x).conj(),
        lambda x: x[:0],
        lambda x: x + torch.rand_like(x),
        lambda x: None,
        lambda x: x * torch.from_numpy(np.random.rand(8)),
        lambda x: x.to(torch.float8_e4m3fn),
        lambda x: x.to(torch.uint8).view(getattr(torch, "float4_e2m1fn_x2", torch.int8)),
    ],
)
def test_unusual_but_right_results(fn):
    assert_quiet(check(fn, (torch.randn(8),), backends=CHEAP))


def test_inputs_keep_their_strides_and_their_sharing():
    def fn(whole, part):
        assert part.stride() == (8,)
        part.zero_()
        return whole.sum(0)[1].eq(0).float().log()

    whole = torch.ones(4, 8)
    assert_quiet(check(fn, (whole, whole[:, 1]), backends="eager"))


def test_an_intermediate_input_may_be_written_in_place():
    assert_quiet(check(lambda x: x.relu_(), (torch.randn(4, requires_grad=True) * 2,), backends=CHEAP))


def test_a_target_that_disagrees_with_itself_is_not_compared():
    counter = itertools.count()

    @torch.library.custom_op("test_backends::next", mutates_args=())
    def following(x: torch.Tensor) -> torch.Tensor:
        return x + next(counter)

    following.register_fake(lambda x: torch.empty_like(x))
    report = check(lambda x: following(x), (torch.ones(2),), backends="eager")
    assert_quiet(report)
    assert not report.result.backends["eager"].compared
    assert "the output" in [gap.what for gap in report.result.not_checked]

    def wrong_beside_it(x):
        return following(x), x + torch.compiler.is_compiling()

    (finding,) = check(wrong_beside_it, (torch.ones(2),), backends="eager").findings
    assert finding.message.startswith("`output[1]`")


def test_a_wrong_output_names_the_element():
    def fn(x):
        return x, x + (torch.arange(4) == 2) * torch.compiler.is_compiling()

    report = check(fn, (torch.zeros(4),), backends=CHEAP)
    (finding,) = report.findings
    assert finding.message.startswith("`output[1]` is not the same under `eager`")
    assert "1 of 4 elements differ; at [2] it holds 1 instead of 0" in finding.message
    assert statuses(report) == ["fail", "fail"]


def test_a_lost_write_to_an_input_is_found_at_the_stage_that_loses_it(load):
    module = load("""
        import torch
        @torch.library.custom_op("ops::fill", mutates_args=())
        def fill(x: torch.Tensor) -> None:
            x.numpy()[:] = 7
        fill.register_fake(lambda x: None)
        def fn(cache):
            fill(cache)
            return torch.ones(1)
    """)
    report = check(module.fn, (torch.zeros(4),), backends=CHEAP)
    assert statuses(report) == ["pass", "fail"]
    cause, symptom = report.findings
    assert cause.rule == "undeclared-mutation"
    assert symptom.message.startswith("`cache` after the call")
    assert symptom.remedy.startswith(f"Fix `{module.__name__}::fill` first")


def test_a_wrong_gradient_is_found():
    def fn(x):
        return x.detach() * 2 + x * 0 if torch.compiler.is_compiling() else x * 2

    (finding,) = check(fn, (torch.ones(3, requires_grad=True),), backends="eager").findings
    assert finding.message.startswith("the gradient of `x`")


def test_an_op_without_a_backward_fails_from_aot_eager_on(load):
    module = load("""
        import torch
        @torch.library.custom_op("ops::shift", mutates_args=())
        def shift(x: torch.Tensor) -> torch.Tensor:
            return x + 1
        shift.register_fake(lambda x: torch.empty_like(x))
        def fn(x):
            return shift(x)
    """)
    report = check(module.fn, (torch.ones(3, requires_grad=True),))
    assert statuses(report) == ["pass", "fail", "skipped"]
    assert [finding.rule for finding in report.findings] == ["missing-backward"]
    assert "under `aot_eager`" in report.findings[0].notes[0]
    assert "autograd formula" in report.findings[0].torch_error


def test_a_fake_with_the_wrong_strides_fails_only_under_inductor(load):
    module = load("""
        import torch
        @torch.library.custom_op("ops::flip", mutates_args=())
        def flip(x: torch.Tensor) -> torch.Tensor:
            return x.t().clone()
        flip.register_fake(lambda x: x.new_empty(x.shape[::-1]))
        def fn(x):
            return flip(x)
    """)
    report = check(module.fn, (torch.ones(3, 4),))
    assert statuses(report) == ["pass", "pass", "fail"]
    assert [(finding.rule, finding.backend) for finding in report.findings] == [("fake-mismatch", "inductor")]

    report = check(module.fn, (torch.ones(3, 4),), quick=True)
    assert [finding.rule for finding in report.findings] == ["backend-failure"]
    assert report.findings[0].location.function == "fn"
    assert "`aot_eager` runs it" in report.findings[0].notes[0]


def test_a_changed_backward_is_not_hidden_by_a_cached_graph():
    @torch.library.custom_op("test_backends::double", mutates_args=())
    def double(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    double.register_fake(lambda x: torch.empty_like(x))
    for gain in (2, 3):  # a graph kept from the first round would give the old gradient
        double.register_autograd(lambda ctx, grad, gain=gain: grad * gain)
        assert_quiet(check(lambda x: double(x), (torch.ones(3, requires_grad=True),), backends="inductor", quick=True))


class GrowingCache:
    def __init__(self):
        self.layers, self.steps = [], 0

    def add(self, keys):
        self.layers = [torch.cat([*self.layers, keys])]
        self.steps += 1
        return self.layers[0]


@pytest.mark.parametrize("is_filled", [False, True])
def test_a_cache_that_grows_is_put_back_between_runs(is_filled):
    layer, cache = torch.nn.Linear(4, 4), GrowingCache()
    if is_filled:
        cache.add(torch.randn(3, 4))
    before = dict(vars(cache))
    report = check(
        lambda x, cache: cache.add(layer(x)).sum(0), {"x": torch.randn(1, 4), "cache": cache}, backends="aot_eager"
    )
    run = report.result.backends["aot_eager"]
    assert (report.findings, run.compared, run.backward, run.graphs) == ((), True, True, 2 if is_filled else 3)
    assert (cache.layers is before["layers"], cache.steps) == (True, before["steps"])


def test_what_a_call_leaves_in_a_cache_is_compared():
    def fn(x, cache):
        cache.add(x + torch.compiler.is_compiling())

    (finding,) = check(fn, (torch.randn(1, 4), GrowingCache()), backends="eager").findings
    assert finding.message.startswith("`cache.layers[0]` after the call is not the same")


@pytest.mark.skipif(torch.__version__ < "2.8", reason="there it breaks under fullgraph=True too")
def test_a_graph_that_only_fullgraph_captures_says_so():
    sized_by_data, plain = (
        check(fn, torch.randn(8), backends="eager") for fn in (lambda x: x[x > 0].sum(), lambda x: x.relu().sum())
    )
    assert (sized_by_data.passed, plain.result.notes) == (True, ())
    assert "capture_dynamic_output_shape_ops" in sized_by_data.result.notes[0]
