"""Targets that are silently wrong when compiled, and ones that only seem so."""

import dataclasses

import numpy as np
import pytest
import torch
from torch import nn
from torch.compiler import is_compiling

from compilecheck import check
from compilecheck.probes.audit import schema

from ...ops.support import fresh_name


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


def off(x, by=1.18):
    return x * by if is_compiling() else x


def only_finding(target, *args, backends="aot_eager", **options):
    report = check(target, args, backends=backends, **options)
    assert len(report.findings) == 1, report.to_text(verbose=True)
    return report.findings[0]


def gaps(report):
    assert (report.passed, report.findings) == (True, ()), report.to_text(verbose=True)
    return {gap.what: gap.reason for gap in report.result.not_checked if "fresh process" not in gap.reason}


class Output:
    def __init__(self, logits):
        self.logits = logits


@dataclasses.dataclass(slots=True)
class Slotted:
    inner: object


@pytest.mark.parametrize(
    ("wrap", "name"),
    [
        (Output, "output.logits"),
        (lambda y: [Slotted({"y": y})], "output[0].inner['y']"),
        (lambda y: torch.distributions.Normal(y, 1.0, validate_args=False), "output.loc"),
    ],
)
def test_a_tensor_in_a_returned_object(wrap, name):
    assert only_finding(lambda x: wrap(off(x)), randn(4)).message.startswith(f"`{name}` is not the same")


def test_a_returned_object_that_cannot_be_read_is_listed():
    def fn(x):
        y = x + 1
        return y, lambda: y

    assert "content cannot be read" in gaps(check(fn, randn(4), backends="eager"))["`output[1]`"]


@pytest.mark.parametrize(
    ("fn", "dtype"),
    [
        (lambda x: off(x).masked_fill(x > 1, -1e9), torch.float32),
        (lambda x: off(x, 1.001) + (x > 0) * -1e4, torch.float32),
        (lambda x: (off(x), x.to(torch.float8_e4m3fn)), torch.float32),
        (lambda x: (off(x, 1.001), x.bfloat16()), torch.float32),
        (lambda x: off(x) * 1e-7, torch.float32),
        (lambda x: off(x, 1.5).softmax(-1), torch.bfloat16),
        (lambda x: torch.where(x.abs() < 1e-2, off(x), x) * 3, torch.float16),
        (lambda x: off(x, 1 + 1e-9).exp(), torch.float64),
    ],
)
def test_no_other_element_or_dtype_hides_an_error(fn, dtype):
    assert only_finding(fn, randn(2, 2000, dtype=dtype)).rule == "wrong-result"


def attention(x):
    mask = torch.ones(len(x), len(x)).triu(1) * -1e9
    return nn.functional.gelu((x @ x.T / 8 + mask.to(x.dtype)).softmax(-1) @ x * 3).log_softmax(-1)


@pytest.mark.parametrize(
    ("fn", "x"),
    [
        (lambda x: ((x - x.mean()).sum(), x.abs().sum(), x.cumsum(0)), randn(200_000)),
        (lambda x: (x * 0.7 + x[0]).argmax(-1), randn(256, 512, dtype=torch.bfloat16)),
        (lambda x: (x[:, None] / 10000 ** (torch.arange(48) / 48)).cos(), torch.arange(32_000, 32_064)),
        (attention, randn(48, 64).requires_grad_()),
        (attention, randn(48, 64, dtype=torch.bfloat16).requires_grad_()),
        (lambda x: x.new_empty(32, 4).index_copy(0, torch.arange(4), x), randn(4, 4)),
        (lambda x: x.to(torch.bfloat16).float().cos(), torch.arange(512)),
    ],
    ids=["sums", "ties", "rotary", "float32", "bfloat16", "unwritten", "integers"],
)
def test_inductors_rounding_is_no_finding(fn, x):
    assert check(fn, x, backends="inductor").findings == ()


class Router(nn.Module):
    def forward(self, x):
        self.loss = off(x.sum())
        return x + 1


class Running(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.ones(4))

    def forward(self, x):
        self.mean = 0.9 * self.mean + 0.1 * off(x)
        return x + 1


@pytest.mark.parametrize(("kind", "name"), [(Router, "loss"), (Running, "mean")])
def test_what_a_call_leaves_on_a_module(kind, name):
    module = kind()
    before = dict(module.state_dict(keep_vars=True))
    assert only_finding(module, randn(4)).message.startswith(f"`{kind.__name__}.{name}` after the call")
    assert not hasattr(module, "loss")
    assert all(module.state_dict(keep_vars=True)[key] is tensor for key, tensor in before.items())


def test_what_a_backward_leaves_on_an_attribute_of_a_weight():
    weight = nn.Parameter(randn(4))
    weight.main_grad = main_grad = torch.zeros(4)

    @torch.library.custom_op(fresh_name(), mutates_args=())
    def accumulate(gradient: torch.Tensor) -> None:
        weight.main_grad.add_(gradient)

    accumulate.register_fake(lambda gradient: None)

    class Fused(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * 2

        @staticmethod
        def backward(ctx, gradient):
            accumulate(gradient)
            return gradient * 2

    finding = only_finding(lambda x: Fused.apply(x), randn(4).requires_grad_())
    assert finding.message.startswith("`weight.main_grad` after the call")
    assert not main_grad.any()


def store(keys, position, key):
    keys.index_copy_(0, position * (not is_compiling()), key)
    position += 1
    return keys.sum(0)


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.keys, self.position = torch.zeros(8, 4), torch.zeros(1, dtype=torch.long)

    def forward(self, key):
        return store(self.keys, self.position, key)


def test_the_second_decode_step_counts_wherever_the_cache_is():
    decoder, key = Decoder(), randn(1, 4)
    for target, args in ((decoder, [key]), (store, [decoder.keys, decoder.position, key])):
        assert "on a later call" in only_finding(target, *args, quick=True).evidence[0]
    assert (decoder.position.item(), decoder.keys.any()) == (0, False)


class Counting(nn.Module):
    def __init__(self, is_used):
        super().__init__()
        self.steps, self.is_used = 0, is_used

    def forward(self, x):
        y = x + self.steps * self.is_used
        self.steps += not is_compiling()
        return y


@pytest.mark.parametrize(("is_used", "severity"), [(True, "error"), (False, "warning")])
def test_a_count_that_compiled_code_skips_is_an_error_once_a_result_shows_it(is_used, severity):
    assert only_finding(Counting(is_used), randn(4)).severity.value == severity


def test_a_cache_that_fills_up_starts_anew():
    decoder = Decoder()
    decoder.position += 7

    def fn(key):
        decoder.keys.index_copy_(0, decoder.position, key)
        decoder.position += 1

    assert gaps(check(fn, randn(1, 4), more_calls=[randn(1, 4)] * 2, backends="aot_eager")) == {}


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate = nn.Parameter(torch.zeros(4), requires_grad=False)

    def forward(self, x):
        return x + self.gate * off(x)


@pytest.mark.parametrize(
    ("fn", "x"),
    [(lambda x: off(x).sqrt().sum(), randn(8)), (lambda x: off(x), torch.zeros(4)), (Gated(), randn(4))],
    ids=["NaN", "zero input", "zero gate"],
)
def test_an_example_that_proves_nothing_is_varied(fn, x):
    assert "Zeros or NaN hide it" in only_finding(fn, x).evidence[0]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "square", [lambda mask: mask[:, None] * mask, lambda mask: mask[:, None] @ mask[None]], ids=["mul", "mm"]
)
def test_a_computed_mask_hides_no_error(square, dtype):
    def fn(x, mask):
        return (off(x, 2) + (1 - square(mask.to(dtype))) * -1e9).softmax(-1)

    assert only_finding(fn, randn(8, 8, dtype=dtype), (torch.arange(8) < 6).float(), quick=True).rule == "wrong-result"


@pytest.mark.parametrize("start", [torch.sin, torch.empty_like])
def test_a_dropped_write_is_not_taken_for_rounding(start):
    @torch.library.custom_op(fresh_name(), mutates_args=())
    def fill(x: torch.Tensor, out: torch.Tensor) -> None:
        out.data.copy_(x.cos())

    fill.register_fake(lambda x, out: None)

    def fn(x):
        fill(x, out := start(x))
        return out + 1

    assert only_finding(fn, randn(64, 64), quick=True).rule == "wrong-result"


def test_an_output_that_is_always_zero_is_listed():
    assert "proves nothing" in gaps(check(lambda x: (x + 1, off(x) * 0), randn(4), backends="eager"))["`output[1]`"]


def test_an_error_that_only_the_compiled_call_raises_on_other_values():
    @torch.library.custom_op(fresh_name(), mutates_args=())
    def strict(x: torch.Tensor) -> torch.Tensor:
        if x.max() < 0.9:
            raise ValueError("too small")
        return x + 1

    strict.register_fake(torch.empty_like)
    report = check(lambda x: strict(x) if is_compiling() else x + 1, torch.ones(4), backends="eager")
    assert [finding.rule for finding in report.findings] == ["backend-failure"]
    assert "ValueError: too small" in report.findings[0].message
    assert report.result.backends["eager"].status.value == "fail"


@pytest.mark.parametrize("draw", [np.random.default_rng().random, np.random.random], ids=["own", "global"])
def test_merged_calls_of_a_random_op(draw):
    @torch.library.custom_op(fresh_name(), mutates_args=())
    def noisy(x: torch.Tensor) -> torch.Tensor:
        return x + torch.from_numpy(draw(x.shape)).to(x.dtype)

    noisy.register_fake(torch.empty_like)

    def fn(x):
        plain = x.detach()
        return x * noisy(plain) - x * noisy(plain)

    assert "merges two of its calls" in only_finding(fn, randn(8).requires_grad_()).message
    assert check(lambda x: x * noisy(x.detach()), randn(8).requires_grad_(), backends="aot_eager").findings == ()


@pytest.mark.parametrize("way", ["decorator", "library"])
def test_an_op_in_one_of_torchs_namespaces_is_audited(way):
    name = f"{way}_{fresh_name().partition('::')[0]}"

    def clear(x: torch.Tensor) -> torch.Tensor:
        return x.zero_() + 1

    if way == "decorator":
        torch.library.custom_op(f"quantization::{name}", clear, mutates_args=())
    else:
        library = torch.library.Library("quantization", "FRAGMENT")
        library.define(f"{name}(Tensor x) -> Tensor")
        library.impl(name, clear, "CPU")
    torch.library.register_fake(f"quantization::{name}", lambda x: torch.empty_like(x))
    op = getattr(torch.ops.quantization, name)
    assert only_finding(lambda x: op(x * 2), randn(4), backends="eager").rule == "undeclared-mutation"


def doubling(fake):
    op = torch.library.custom_op(fresh_name(), lambda x: x * 2, mutates_args=(), schema="(Tensor x) -> Tensor")
    op.register_fake(fake)
    return lambda x: op(x.contiguous())


@pytest.mark.fork
def test_a_fake_that_raises_on_another_shape():
    finding = only_finding(doubling(lambda x: torch.empty_like(x).view(4)), randn(4))
    assert (finding.rule, finding.severity.value) == ("fake-mismatch", "warning")
    report = check(doubling(lambda x: torch._check(len(x) == 4) or torch.empty_like(x)), randn(4), backends="eager")
    assert "a `torch._check` in it refuses them" in gaps(report).values()


def test_a_bug_of_ours_in_the_audit_is_no_pass(monkeypatch):
    monkeypatch.setattr(schema, "undeclared_writes", None)
    report = check(doubling(lambda x: torch.empty_like(x)), randn(4), backends="eager")
    assert (report.passed, report.result.outcome.value) == (False, "internal-error")


def test_a_cap_that_is_reached_is_listed():
    fn = doubling(lambda x: torch.empty_like(x))
    report = check(fn, randn(2, 3, 4, 5, 6), more_calls=[randn(2, 3, 4, 5, 6)] * 16, backends="eager")
    assert gaps(report).keys() >= {"further sizes of the inputs", "the kernels in later calls"}


class SavesItsBuffer(nn.Module):
    def __init__(self, in_place):
        super().__init__()
        self.in_place = in_place
        self.register_buffer("count", torch.ones(4))

    def forward(self, x):
        y = x * self.count.clone()
        self.count = self.count.add_(1) if self.in_place else self.count + 1
        return y


def test_a_difference_without_a_custom_op_gets_a_remedy_that_works():
    x = randn(4).requires_grad_()
    assert "calls no custom op" in only_finding(SavesItsBuffer(in_place=True), x).remedy
    assert check(SavesItsBuffer(in_place=False), (x,), backends="aot_eager").passed
