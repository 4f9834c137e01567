"""Each Cost rule names the right op, and leaves alone what only resembles its fault."""

import re

import pytest
import torch

from compilecheck.model.report import Severity
from compilecheck.rules import cost

from .conftest import found

ON_GPU = {"cudagraphs-skipped"}
RULES = [pytest.param(rule, id=rule.id, marks=[pytest.mark.gpu] * (rule.id in ON_GPU)) for rule in cost.RULES]
OPS = """
import numpy
from torch import Tensor
from torch.library import custom_op
"""


def backend_for(rule):
    return "inductor" if rule.id in {"extra-copy", *ON_GPU} else "aot_eager"


@pytest.mark.parametrize("rule", RULES)
def test_the_bad_example_gets_its_rule_alone(bench, rule):
    (finding,) = bench(rule.bad, backend_for(rule)).findings
    op = re.search(r"example::\w+", rule.bad)[0]
    assert (finding.rule, finding.cost.op) == (rule.id, op)
    assert f"`{op}`" in finding.message
    assert finding.cost.seconds or finding.cost.bytes
    assert finding.location.source.strip() in rule.bad


@pytest.mark.parametrize("rule", RULES)
def test_the_good_example_is_quiet(bench, rule):
    result = bench(rule.good, backend_for(rule))
    assert result.bench
    assert result.findings == ()


def test_dispatch_counts_the_compiled_calls_forward_and_backward(bench):
    source = """
@custom_op("t::flip", mutates_args=())
def flip(x: Tensor) -> Tensor:
    return -x
flip.register_fake(lambda x: torch.empty_like(x))
flip.register_autograd(lambda ctx, grad: flip(grad))

def fn(x):
    flip(x)  # compiled code drops this one
    for _ in range(7):
        x = flip(x)
    return x
"""
    (finding,) = bench(OPS + source, specs=("f32[4]:grad",)).findings
    assert finding.evidence[0].startswith("14 calls,")
    assert finding.fixable


def test_copies_are_those_beyond_the_targets_own(bench):
    source = """
CONTIGUOUS = getattr(torch.Tag, "needs_contiguous_strides", None)

@custom_op("t::mark", mutates_args=("x",))
def mark(x: Tensor) -> None:
    x.numpy()[0, 0] += 1

def column_sums(name):
    library.define(f"{name}(Tensor x) -> Tensor", tags=[CONTIGUOUS] if CONTIGUOUS else [])
    library.impl(name, lambda x: x.sum(0), "CompositeExplicitAutograd")
    return getattr(torch.ops.t, name)

library = torch.library.Library("t", "FRAGMENT")
strided, prepared = column_sums("strided"), column_sums("prepared")

def fn(cache, a, b, c):
    own = a.clone()
    mark(own)
    evicted = cache[0].clone()
    mark(cache)
    return own, evicted @ cache, strided(b.t()), prepared(c.t().contiguous())
"""
    result = bench(OPS + source, "inductor", ("f32[16,16]", "f32[4,4]", "f32[8,8]", "f32[8,8]"))
    copies = {(one.cost.op, one.location.source.strip()[:11], one.cost.bytes) for one in found(result, "extra-copy")}
    for_strides = {("t::strided", "return own,", 256)} if hasattr(torch.Tag, "needs_contiguous_strides") else set()
    assert copies == {("t::mark", "mark(cache)", 2 * 1024), *for_strides}


def test_a_write_that_changes_nothing_in_the_example_is_still_a_write(bench):
    source = """
@custom_op("t::step", mutates_args="unknown")
def step(floor: Tensor, zeroed: Tensor, optional: Tensor, out: Tensor, read: Tensor, keep: bool) -> None:
    numpy.maximum(floor.numpy(), 0, out=floor.numpy())
    zeroed.zero_()
    if keep:
        optional.numpy()[:] = 7
    out.numpy()[:] = 0

def fn(x):
    floor, zeroed, optional = x.abs(), torch.zeros(4, dtype=torch.int64), x + 1
    out = torch.empty(4, dtype=torch.int32)
    step(floor, zeroed, optional, out, x, False)
    return floor, zeroed, optional, out
"""
    (finding,) = found(bench(OPS + source, specs=("f32[64]",)), "overdeclared-mutation")
    assert finding.message == "`t::step` declares that it writes `read`, and never does"
    assert '`mutates_args=("floor", "zeroed", "optional", "out")`' in finding.remedy
    assert finding.cost.bytes == 256


def test_allocations_views_and_matrix_products_are_not_hidden_operations(bench):
    source = """
@custom_op("t::product", mutates_args=())
def product(x: Tensor) -> Tensor:
    out = torch.zeros_like(x)
    return out.copy_(x.t().contiguous().view(8, 8) @ x @ x)
product.register_fake(lambda x: torch.empty_like(x))

def fn(x):
    return product(x)
"""
    assert found(bench(OPS + source), "hidden-torch-ops") == []


GPU_OP = """
@custom_op("t::scale", mutates_args=(), tags={tags})
def scale(x: Tensor) -> Tensor:
    return x * {factor}
scale.register_fake(lambda x: torch.empty_like(x))

def fn(x):
    y = scale(x @ x)
    {between}
    return y @ y
"""


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("tags", "factor", "between", "op", "said", "is_timed"),
    [
        ("[torch.Tag.cudagraph_unsafe]", "2", "", "t::scale", "runs as 2 CUDA graphs", True),
        ("[]", "x[0, 0].item()", "", "t::scale", "cannot be captured", False),
        ("[]", "2", "torch._dynamo.graph_break()", None, "has graph breaks, so a call runs as 2", True),
        ("[]", "2", "y = y.cpu().cumsum(0).cuda()", None, "out of the capture", True),
    ],
    ids=["tagged", "waits", "break", "host"],
)
def test_why_cuda_graphs_are_split_or_missing(bench, tags, factor, between, op, said, is_timed):
    result = bench(OPS + GPU_OP.format(tags=tags, factor=factor, between=between), "inductor", ("f32[8,8]@cuda",))
    (finding,) = found(result, "cudagraphs-skipped")
    assert (finding.cost.op, finding.severity) == (op, Severity.WARNING)
    assert said in finding.message
    assert list(result.bench.timings) == ["uncompiled", "inductor", *["cuda-graphs"] * is_timed]


@pytest.mark.gpu
def test_training_under_cuda_graphs_is_quiet(bench):
    result = bench(
        "fn = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.ReLU()).cuda()", "inductor", ("f32[4,8]@cuda",)
    )
    assert (result.findings, result.bench.backward) == ((), True)
    assert result.bench.timings["cuda-graphs"].peak_bytes > 0


@pytest.mark.gpu
def test_dispatch_that_the_gpu_hides_is_no_cost(bench):
    source = OPS + GPU_OP.format(tags="[]", factor="2", between="")
    assert bench(source, "inductor", ("f32[4096,4096]@cuda",)).findings == ()


@pytest.mark.gpu
def test_a_result_that_only_a_replay_gets_wrong_is_not_timed(bench):
    source = GPU_OP.format(tags="[]", factor="(3 if torch.cuda.is_current_stream_capturing() else 2)", between="")
    result = bench(OPS + source, "inductor", ("f32[8,8]@cuda",))
    assert [one.backend for one in found(result, "wrong-result")] == ["cuda-graphs"]
    assert list(result.bench.timings) == ["uncompiled", "inductor"]
