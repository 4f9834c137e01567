"""What torch's disk caches are told about an op and its constants."""

import dataclasses
import enum
import logging
import os
import pathlib

import numpy as np
import pydantic
import pytest
import sympy
import torch

from compilecheck import custom_op

from .support import compiled, fresh_name, python

X = torch.ones(2)
LOG = logging.getLogger(__name__)


class Mode(enum.Enum):
    WIDE = 2


class Model(pydantic.BaseModel):
    width: int = 2


@dataclasses.dataclass
class Config:
    width: int = 2
    modes: list = dataclasses.field(default_factory=lambda: [Mode.WIDE])


class Format:
    width = 2

    @classmethod
    def is_known(cls):
        return cls in FORMATS


class Hostile:
    width = 2

    def __getattribute__(self, name):
        if name.startswith("__"):
            raise ZeroDivisionError
        return object.__getattribute__(self, name)


FORMATS, MODEL, CONFIG, HOSTILE, TABLE = {Format}, Model(), Config(), Hostile(), np.full(1, 2)
HUGE = [2] * 1_000_000


def same(value):
    return value


def with_fake(width):
    op = custom_op(fresh_name(), lambda x: x * 2, mutates_args=(), schema="(Tensor x) -> Tensor")
    op.register_fake(lambda x: x.new_empty(width()))
    return op


@pytest.mark.parametrize(
    ("width", "edit"),
    [
        (lambda: MODEL.width, lambda patch: patch.setattr(MODEL, "width", 3)),
        (lambda: same(CONFIG).width, lambda patch: patch.setattr(CONFIG, "modes", [])),
        (lambda: same(Format).width, lambda patch: patch.setattr(Format, "width", 3)),
        (lambda: Format.is_known() + 1, lambda patch: patch.setitem(globals(), "FORMATS", set())),
        (lambda: int(np.prod(TABLE)), lambda patch: patch.setitem(globals(), "TABLE", np.full(1, 3))),
        (lambda: LOG.debug("traced") or same(2), lambda patch: patch.setitem(globals(), "same", lambda value: 3)),
    ],
    ids=["pydantic", "dataclass", "class", "set of classes", "array", "helper"],
)
def test_the_key_changes_with_what_a_fake_reads(monkeypatch, width, edit):
    op = with_fake(width)
    before = op._digest(())
    assert torch.equal(compiled(lambda x: op(x), "aot_eager")(X), X * 2)
    again = op._digest(())
    edit(monkeypatch)
    assert before in (again, None)
    assert before is None or op._digest(()) != before
    assert before is not None or "np" in width.__code__.co_names


@pytest.mark.parametrize(
    "width",
    [
        lambda: int(sympy.ceiling(1.5)),
        lambda: HOSTILE.width,
        lambda: HUGE[0],
        lambda: int(os.environ.get("WIDTH", "2")),
        lambda: 1 + pathlib.Path(__file__).exists(),
    ],
    ids=["sympy", "raises", "huge", "environment", "file"],
)
def test_a_fake_without_a_safe_key_compiles_and_is_not_cached(width):
    op, counters = with_fake(width), torch._dynamo.utils.counters
    counters.clear()
    assert op._digest(()) is None
    assert torch.equal(compiled(lambda x: op(x))(X), X * 2)
    assert counters["inductor"]["fxgraph_cache_bypass"] == 1


def test_an_autocast_rule_takes_effect_at_once_and_changes_the_key():
    op = with_fake(lambda: 2)
    before, model = op._digest(()), compiled(lambda x: op(x), "aot_eager")
    with torch.autocast("cpu"):
        assert model(X).dtype is torch.float32
        op.register_autocast("cpu", torch.bfloat16)
        assert model(X).dtype is torch.bfloat16
    assert op._digest(()) not in (before, None)


PROGRAM = """
import dataclasses, sys, torch
from torch._dynamo.utils import counters
from compilecheck import Constant, jit_op, like

@dataclasses.dataclass
class Config:
    gain: int

class Plain:
    def __init__(self, gain):
        self.gain = gain

def define(name, for_backward):
    @jit_op("{namespace}::" + name, outputs={{"out": like("x")}})
    def scale(x: torch.Tensor, out, config: Constant[object]):
        out.copy_(x * config.gain)

    scale.register_autograd(
        lambda ctx, grad: (scale(grad, for_backward(ctx.config)), None),
        setup_context=lambda ctx, inputs, output: setattr(ctx, "config", inputs[1]),
    )
    return scale

same, another = define("same", lambda config: config), define("another", lambda config: Config(-config.gain))
gain = int(sys.argv[1])
for op, config in ((same, Config(2)), (same, Plain(gain)), (another, Config(3))):
    counters.clear()
    x = torch.ones(1, requires_grad=True)
    torch.compile(lambda x: op(x, config), fullgraph=True)(x).backward()
    print(int(x.grad), counters["aot_autograd"]["autograd_cache_hit"])
"""


def test_another_process_gets_a_cached_graph_only_where_it_knows_every_constant(write):
    write("main.py", PROGRAM.format(namespace=fresh_name().partition("::")[0]))
    assert python("main.py", 5).stdout.splitlines() == ["2 0", "5 0", "-3 0"]
    assert python("main.py", 100).stdout.splitlines() == ["2 1", "100 0", "-3 0"]
