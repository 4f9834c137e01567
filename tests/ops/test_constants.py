"""Arguments that no schema has a type for."""

import dataclasses
import decimal
import enum
import fractions
import functools
import pathlib
from typing import NamedTuple

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import Tensor
from torch._dynamo.testing import CompileCounter

from compilecheck import Constant, jit_op, like
from compilecheck.ops.constants import record_for

from .support import compiled, fresh_name, python

X = torch.arange(4.0)


class Mode(enum.Enum):
    ADD = 1
    MULTIPLY = 2


@dataclasses.dataclass
class Config:
    gain: object
    mode: Mode = Mode.ADD


@dataclasses.dataclass(frozen=True)
class Frozen:
    tiles: object


class Pair(NamedTuple):
    first: int
    second: int


class Plain:
    def __init__(self, gain):
        self.gain = gain

    def __call__(self, x):
        return x * self.gain

    def apply(self, x):
        return x * self.gain


def multiplying(gain):
    return lambda x: x * gain


def recording():
    seen = []

    @jit_op(fresh_name(), build=lambda value: [value], outputs={"out": like("x")})
    def record(kernel, x: Tensor, out, value: Constant[object] = Frozen((1, 2))):
        assert kernel[0] == value
        seen.append(value)
        out.copy_(value(x) if callable(value) and not isinstance(value, type) else x)

    return record, seen


PAIRS = {
    "numbers": (1, 2),
    "equal numbers": (1, 1.0),
    "floats": (0.5, 0.25),
    "text": ('a "quoted"\n\\', "é"),
    "none": (None, False),
    "dtypes": (torch.float16, torch.bfloat16),
    "enums": (Mode.ADD, Mode.MULTIPLY),
    "classes": (Config, Frozen),
    "dataclasses": (Config(2), Config(2, Mode.MULTIPLY)),
    "nested": (Frozen([Config(1)]), Frozen([Config(2)])),
    "named tuples": (Pair(1, 2), Pair(2, 1)),
    "sizes": (torch.Size([2]), torch.Size([3])),
    "dicts": ({"tile": (1, 2)}, {"tile": (1, 3)}),
    "sets": (frozenset({1, 2}), {3}),
    "torch functions": (torch.relu, torch.sin),
    "functions": (torch.nn.functional.silu, torch.nn.functional.softsign),
    "closures": (multiplying(2), multiplying(3)),
    "partials": (functools.partial(torch.mul, other=2), functools.partial(torch.mul, other=3)),
    "objects": (Plain(2), Plain(3)),
    "methods": (Plain(2).apply, Plain(3).apply),
    "modules": (torch.nn.ReLU(), torch.nn.Tanh()),
}


@pytest.mark.parametrize("backend", [None, "aot_eager"])
@pytest.mark.parametrize("name", PAIRS)
def test_the_kernel_gets_each_value(name, backend):
    record, seen = recording()
    counter = CompileCounter()

    def model(x, value):
        return record(x, value)

    first, second = PAIRS[name]
    for function in (compiled(model, backend), compiled(model, counter)) if backend else (model,):
        for value in (first, second, first, second):
            result = function(X, value)
            if callable(value) and not isinstance(value, type):
                assert torch.equal(result, value(X))
            else:
                assert (seen[-1], type(seen[-1])) == (value, type(value))
    assert counter.frame_count <= 3


@pytest.mark.parametrize("backend", [None, "inductor"])
def test_a_value_that_is_changed_between_calls(backend):
    record, seen = recording()
    model = torch.nn.Module()
    model.config = Config(1)

    def forward(x):
        return record(x, value=model.config)

    forward = compiled(forward, backend) if backend else forward
    for gain in (1, 2, 3, 0.5, 0.25, 0.125, 1):
        model.config.gain = gain
        forward(X)
    assert [value.gain for value in seen] == [1, 2, 3, 0.5, 0.25, 0.125, 1]


@pytest.mark.parametrize("backend", [None, "inductor"])
def test_values_that_are_made_in_the_traced_code(backend):
    record, seen = recording()

    def model(x):
        return record(record(record(record(x), Config(x.shape[0])), {"shape": x.shape}), lambda y: y + 1)

    model = compiled(model, backend, dynamic=True) if backend else model
    for size in (4, 5):
        assert model(torch.zeros(size)).tolist() == [1] * size
        assert seen[-4:-1] == [Frozen((1, 2)), Config(size), {"shape": (size,)}]
    assert seen[3] is seen[7]


@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_closures_go_by_the_values_they_hold_now(backend):
    record, seen = recording()
    model = compiled(lambda x, function: record(x, function), backend) if backend else record

    def sweep():
        return [model(X, lambda x: x * gain)[1].item() for gain in (1, 2, 3)]  # noqa: B023

    assert [sweep() for _ in range(4)] == [[1, 2, 3]] * 4
    assert len(set(seen)) == 3
    shift = 1

    def shifted(x):
        return x + shift

    for shift in (1, 5, 1):
        assert model(X, shifted)[0] == shift


@dataclasses.dataclass
class Derived:
    count: int
    scale = 1.0

    def __post_init__(self):
        self.scale = 1 / self.count

    @functools.cached_property
    def ones(self):
        return torch.ones(self.count)


@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_state_that_is_no_field(backend):
    record, seen = recording()

    def model(x, given):
        return record(record(x, given), Derived(2))

    given = Derived(4)
    assert len(given.ones) == 4
    (compiled(model, backend) if backend else model)(X, given)
    assert [value.scale for value in seen] == [0.25, 0.5]


def test_a_modules_own_method():
    record, _ = recording()

    class Model(torch.nn.Module):
        def forward(self, x):
            return record(x, self.double)

        def double(self, x):
            return x * 2

    assert torch.equal(torch.compile(Model(), backend="aot_eager", fullgraph=True)(X), X * 2)


@pytest.mark.parametrize("kind", [fractions.Fraction, np.float32, decimal.Decimal, pathlib.Path, str.encode])
def test_values_with_an_equality_get_tokens_by_content(kind):
    first, other, again = (record_for(kind(text), "it") for text in ("351", "352", "351"))
    assert (first is again, first.token == other.token, first.is_local) == (True, False, False)


def test_registered_functions_get_values():
    @jit_op(fresh_name(), fake=lambda x, config: x.new_empty(config.gain * len(x)))
    def repeat(x: Tensor, config: Constant[Config]) -> Tensor:
        return x.repeat(config.gain)

    def keep(ctx, inputs, output):
        ctx.config = inputs[1]

    repeat.register_autograd(lambda ctx, grad: (grad.view(ctx.config.gain, -1).sum(0), None), setup_context=keep)
    repeat.register_vmap(lambda info, dims, x, config: (x.repeat(1, config.gain), 0))
    x = X.clone().requires_grad_()
    compiled(lambda x: repeat(x, Config(3)).sum())(x).backward()
    assert x.grad.tolist() == [3] * 4
    assert torch.vmap(lambda row: repeat(row, Config(2)))(X.view(2, 2)).shape == (2, 4)
    repeat.register_kernel("cpu", lambda x, config: x + config.gain)
    assert torch.equal(repeat(X, Config(5)), X + 5)


@pytest.mark.parametrize("strict", [False, True])
def test_export(strict):
    record, seen = recording()
    module = type("Model", (torch.nn.Module,), {"forward": lambda self, x: record(x, Config(7))})()
    assert torch.equal(torch.export.export(module, (X,), strict=strict).module()(X), X)
    assert seen == [Config(7)]


def test_values_that_are_refused():
    record, _ = recording()
    with pytest.raises(TypeError, match="cannot hold a tensor"):
        record(X, Config(X))
    with pytest.raises(Exception, match="cannot hold a tensor"):
        compiled(lambda x: record(x, Config(x)), "eager")(X)
    with pytest.raises(
        Exception, match=r"the constant `value` of .* holds a `Plain` that is made inside compiled code"
    ):
        compiled(lambda x: record(x, Plain(2)), "eager")(X)
    circular = []
    circular.append(circular)
    with pytest.raises(TypeError, match=r"the constant `value` of .* holds itself"):
        record(X, circular)
    with pytest.raises(RuntimeError, match="expected at most 2 argument"):
        record(X, X, 1)
    with pytest.raises(LookupError, match="Config#0 is not known in this process"):
        record._opoverload(X, "Config#0")


def test_tokens_are_the_same_in_every_process():
    program = """
import dataclasses, numpy, pathlib, re, torch
from compilecheck.ops.constants import record_for
@dataclasses.dataclass
class Config:
    parts: object
parts = [frozenset("abc"), torch.relu, lambda x: x in {"p", "q"}, object, numpy.eye(2), pathlib.Path("a"), numpy.add]
record = record_for(Config([*parts, torch.ops.aten.relu, re.compile("a"), numpy.dtype("f4")]), "it")
print(record.token, record.is_local)
"""
    first, second = (python("-c", program, PYTHONHASHSEED=seed).stdout for seed in "12")
    assert first == second
    assert first.endswith(" False\n")


LEAVES = st.none() | st.booleans() | st.integers(-2, 2) | st.sampled_from([0.0, -0.0, 1.0, float("nan"), "1", "", b""])
TREES = st.recursive(
    LEAVES,
    lambda inner: st.lists(inner, max_size=2) | st.tuples(inner) | st.builds(Config, inner) | st.builds(Frozen, inner)
    | st.dictionaries(st.sampled_from("ab"), inner),
    max_leaves=4,
)  # fmt: skip


@settings(derandomize=True, database=None, deadline=None, max_examples=300)
@given(TREES, TREES)
def test_a_token_stands_for_exactly_one_value(one, other):
    assert repr(record_for(one, "it").value()) == repr(one)
    assert (record_for(one, "it").token == record_for(other, "it").token) == (repr(one) == repr(other))
