"""Random constants are edited between calls, and each result is compared with plain Python's."""

import collections
import dataclasses
import functools
import random
import types

import numpy as np
import pytest
import torch
from torch import Tensor

from compilecheck import Constant, hoist, jit_op, like

from .support import compiled, fresh_name

X = torch.ones((), dtype=torch.float64)


@dataclasses.dataclass
class Settings:
    part: object


@dataclasses.dataclass(frozen=True)
class Frozen:
    part: object


class Holder:
    def __init__(self, part):
        self.part = part


class Slotted:
    __slots__ = ("part",)

    def __init__(self, part):
        self.part = part


class Tagged(list):
    part = None


def total(value):
    """Return a number that depends on every part of the value, and on its type."""
    if isinstance(value, int | float):
        return value * (1 if type(value) is int else 1.5)
    if isinstance(value, np.ndarray | Tensor):
        return float(value.sum())
    if isinstance(value, functools.partial):
        return 2 + total(value.args)
    if callable(value):
        return 3 + total(value())
    if isinstance(value, dict):
        return 4 + total(list(value.values()))
    if type(value) in (list, tuple):
        return sum(weight * total(part) for weight, part in enumerate(value, 1))
    return 5 + total(value.part)


class Example:
    """A random value, with a function for each place in it that can be edited."""

    def __init__(self, seed):
        self.random, self.edits, self.has_tensor = random.Random(seed), [], False
        self.value = self.container(self.random.randint(1, 3))

    def edit(self):
        if self.edits:
            self.random.choice(self.edits)()

    def number(self):
        return self.random.choice([int, float])(self.random.randint(1, 50))

    def part(self, depth):
        if depth:
            return self.container(depth)
        kind = self.random.choices(["number", "array", "tensor"], [6, 3, 1])[0]
        if kind == "number":
            return self.number()
        self.has_tensor |= kind == "tensor"
        values = np.ones(3) if kind == "array" else torch.ones(3)
        memory = values if kind == "array" else values.numpy()  # a write that no version counter sees
        self.edits.append(lambda: memory.fill(self.number()))
        return values

    def container(self, depth):
        part = self.part(depth - 1)
        kinds = [list, tuple, dict, collections.OrderedDict, Settings, Frozen, Holder, Slotted, Tagged, "closure"]
        kind = self.random.choice([*kinds, functools.partial, types.SimpleNamespace])
        if kind == "closure":

            def assign():
                nonlocal part
                part = self.number()

            self.edits.append(assign)
            return lambda: part
        if kind is functools.partial:
            return functools.partial(print, part)
        if kind is Frozen:
            return Frozen(part)
        if kind is tuple:
            return part, self.part(depth - 1)
        if kind is list:
            value = [part]
            self.edits.append(lambda: value.append(self.number()))
        elif issubclass(kind, dict):
            value = kind(first=part)
            self.edits.append(lambda: value.update(second=self.number()))
        else:
            value = kind() if kind in (Tagged, types.SimpleNamespace) else kind(part)
            value.part = part
            self.edits.append(lambda: setattr(value, "part", self.number()))
        return value


@pytest.fixture(scope="module")
def users():
    @jit_op(fresh_name(), outputs={"out": like("x")})
    def launch(x: Tensor, out, value: Constant[object]):
        out.copy_(x * total(value))

    @jit_op(fresh_name(), build=lambda value: [total(value)], outputs={"out": like("x")})
    def builder(kernel, x: Tensor, out, value: Constant[object]):
        out.copy_(x * kernel[0])

    @jit_op(fresh_name(), outputs={"out": like("x")})
    def with_backward(x: Tensor, out, value: Constant[object]):
        out.copy_(x * total(value))

    with_backward.register_autograd(
        lambda ctx, grad: (grad * ctx.total, None),
        setup_context=lambda ctx, inputs, output: setattr(ctx, "total", total(inputs[1])),
    )
    hoisted = hoist(total)
    return {
        "launch": launch,
        "builder": builder,
        "backward": with_backward,
        "hoist": lambda x, value: x * hoisted(value),
    }


@pytest.mark.parametrize("user", ["launch", "builder", "backward", "hoist"])
@pytest.mark.parametrize(
    ("backend", "seeds"),
    [(None, range(300)), ("aot_eager", range(16)), ("inductor", [16])],
    ids=["none", "aot", "inductor"],
)
def test_each_call_gives_what_python_gives_or_refuses_a_tensor(users, user, backend, seeds):
    function = users[user]
    for seed in seeds:
        example = Example(seed)
        model = compiled(lambda x, value: function(x, value), backend) if backend else function
        for _ in range(3):
            x = X.clone().requires_grad_(user == "backward")
            try:
                y = model(x, example.value)
            except Exception as error:
                if not (example.has_tensor and "cannot hold a tensor" in str(error)):
                    raise
            else:
                assert y.item() == total(example.value), seed
                assert not x.requires_grad or torch.autograd.grad(y, x)[0].item() == y.item(), seed
            example.edit()
