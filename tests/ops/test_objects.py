"""Objects as constants: what an op sees of them, what it may write, and how long they live."""

import copy
import dataclasses
import functools
import gc
import io
import math
import pickle
import weakref

import numpy as np
import pytest
import torch
from torch import Tensor
from torch._dynamo.testing import CompileCounter

from compilecheck import Constant, jit_op, like

from .support import compiled, fresh_name

X = torch.ones(1)
BACKENDS = pytest.mark.parametrize("backend", [None, "aot_eager"])


@dataclasses.dataclass
class Config:
    gain: object = 2


class Options:
    gain = 2


class Layer(torch.nn.Module):
    def __init__(self, gain=2):
        super().__init__()
        self.gain, self.steps, self.weight = gain, 0, torch.nn.Parameter(torch.ones(1))
        self.register_buffer("table", torch.ones(1))

    def scaled(self, x):
        return x * self.gain


def launching(use):
    @jit_op(fresh_name(), outputs={"out": like("x")})
    def op(x: Tensor, out, value: Constant[object]):
        out.copy_(x * use(value))

    return op


def building(build):
    @jit_op(fresh_name(), build=build, outputs={"out": like("x")})
    def op(kernel, x: Tensor, out, value: Constant[object]):
        out.copy_(kernel(x) if callable(kernel) else x * kernel)

    return op


def under(backend, op):
    return compiled(lambda x, value: op(x, value), backend) if backend else op


def test_a_launch_gets_the_model_itself_and_training_recompiles_nothing():
    op, layer, counter = launching(lambda layer: layer.weight.item() * layer.steps), Layer(), CompileCounter()
    model = under(counter, op)
    for step in range(1, 4):
        layer.steps, layer.weight.data = step, torch.tensor([10.0 * step])
        assert model(X, layer).item() == op(X, layer).item() == 10 * step**2
    assert counter.frame_count == 1


@BACKENDS
def test_a_builder_runs_again_only_when_what_it_reads_has_changed(backend):
    builds = []
    model, layer = under(backend, building(lambda value: builds.append(value.gain) or value.gain)), Layer()
    for layer.gain, layer.steps in ((2, 1), (2, 2), (3, 3), (2, 4)):
        assert model(X, layer).item() == layer.gain
    assert builds == [2, 3]


@BACKENDS
def test_a_builder_follows_a_class_attribute(backend, monkeypatch):
    model = under(backend, building(lambda value: value.gain))
    for value in (Options, Options(), Options()):
        for gain in (2, 3):
            monkeypatch.setattr(Options, "gain", gain)
            assert model(X, value).item() == gain


def test_a_builder_that_reads_a_models_tensor_is_refused():
    with pytest.raises(TypeError, match=r"the constant `value` of .* cannot hold a tensor"):
        building(lambda value: value.weight.item())(X, Layer())
    assert building(lambda value: value.weight.shape[0])(X, Layer()).item() == 1


def test_a_fake_follows_the_object_that_it_reads():
    @jit_op(fresh_name(), fake=lambda x, layer: x.new_empty(layer.gain))
    def repeat(x: Tensor, layer: Constant[Layer]) -> Tensor:
        return x.repeat(layer.gain)

    model, layer = compiled(lambda x, layer: x * len(repeat(x, layer)), "aot_eager"), Layer()
    for layer.gain in (2, 3):
        assert model(X, layer).item() == layer.gain


@BACKENDS
@pytest.mark.parametrize(
    ("make", "write"),
    [
        (Config, lambda config: setattr(config, "gain", 3)),
        (lambda: {"gain": [1]}, lambda options: options["gain"].pop()),
        (lambda: np.ones(2), lambda array: array.fill(5)),
        (lambda: (lambda log: lambda: log.append(1))([]), lambda function: function()),
    ],
    ids=["dataclass", "nested", "array", "closure"],
)
def test_a_write_to_a_copy_is_an_error_each_time(backend, make, write):
    for op in (launching(lambda value: write(value) or 1), building(lambda value: write(value) or 1)):
        with pytest.raises(RuntimeError, match=r"the constant `value` of .* was changed by the op"):
            under(backend, op)(X, make())


@BACKENDS
def test_a_launch_writes_to_an_object_and_to_a_closures_variable(backend):
    calls, options = 0, Options()

    def count():
        nonlocal calls
        calls += 1
        options.gain = calls
        return calls

    model = under(backend, launching(lambda value: value[0]()))
    assert [model(X, [count]).item() for _ in range(3)] == [1, 2, 3]
    assert (calls, options.gain) == (3, 3)


def test_effects_that_a_graph_would_put_out_of_order_are_refused():
    @jit_op(fresh_name(), outputs={"out": like("x")})
    def step(x: Tensor, out, layer: Constant[Layer]):
        layer.steps += 1
        out.copy_(x * layer.gain * layer.table.abs_())

    def assigns_first(x, layer):
        layer.gain = 5
        return step(x, layer)

    def writes_the_tensor(x, layer):
        y = step(x, layer)
        layer.table.add_(1)
        return y

    def assigns_something_else(x, layer):
        layer.last = x
        return step(x, layer)

    for function, message in (
        (assigns_first, "holds `layer.gain`, which the compiled code changes before the op runs"),
        (writes_the_tensor, "cannot hold a tensor that the compiled code writes"),
        (lambda x, layer: step(x, layer) * layer.table, "holds `layer.*table.*`, which the op changes"),
        (lambda x, layer: step(x, layer) * layer.steps, "holds `layer.steps`, which the op changes"),
    ):
        with pytest.raises(Exception, match=message):
            compiled(function, "aot_eager")(X, Layer())
    assert compiled(assigns_something_else, "aot_eager")(X, Layer()).item() == 2


def test_a_dataclass_that_the_compiled_code_edits_first():
    op = launching(lambda config: config.gain)

    def model(x, config):
        before = op(x, config)
        config.gain = 7
        return before + op(x, config)

    assert compiled(model, "aot_eager")(X, Config(2)).item() == 9


@BACKENDS
def test_an_edited_default_is_seen(backend):
    default = Config(2)

    @jit_op(fresh_name(), outputs={"out": like("x")})
    def scale(x: Tensor, out, shift: int = 0, config: Constant[Config] = default):
        out.copy_(x * config.gain + shift)

    model = compiled(lambda x: scale(x), backend) if backend else scale
    for default.gain in (2, 5, 2):
        assert model(X).item() == default.gain


def annotated(size):
    def kernel(x: size): ...

    kernel.warps = size
    return kernel


class Tiles(dict):
    def __missing__(self, key):
        return self.fallback


def tiles(fallback):
    value = Tiles()
    value.fallback = fallback
    return value


@BACKENDS
@pytest.mark.parametrize(
    ("make", "read"),
    [
        (annotated, lambda function: function.__annotations__["x"]),
        (annotated, lambda function: function.warps),
        (tiles, lambda value: value["any"]),
        (lambda gain: torch.compiler.disable(lambda: gain), lambda function: function()),
        pytest.param(
            lambda gain: functools.cache(lambda: gain),
            lambda function: function(),
            marks=pytest.mark.skipif(torch.__version__ < "2.13", reason="Dynamo cannot pass on a cached function"),
        ),
        (lambda gain: np.float32(0.0 if gain == 2 else -0.0), lambda zero: 2.5 - math.copysign(0.5, zero)),
        (lambda gain: eval("lambda: GAIN", {"GAIN": gain}), lambda function: function()),
    ],
    ids=["annotation", "attribute", "subclass", "disabled", "cached", "sign", "generated"],
)
def test_values_that_look_alike_get_their_own_kernels(backend, make, read):
    model = under(backend, building(lambda value: read(value)))
    assert [model(X, make(gain)).item() for gain in (2, 3, 2)] == [2, 3, 2]


@BACKENDS
@pytest.mark.parametrize("make", [lambda layer: layer, lambda layer: [layer.scaled]], ids=["itself", "method"])
def test_a_model_is_freed_with_the_kernel_that_refers_to_it(backend, make):
    builds = []

    def build(value):
        builds.append(1)
        return value[0] if isinstance(value, list) else value.scaled

    op, layer = building(lambda value: build(value)), Layer()
    del layer.weight, layer.table
    model = under(backend, op)
    assert [model(X, make(layer)).item() for _ in range(2)] == [2, 2]
    assert builds == [1]
    assert copy.deepcopy(layer).gain == pickle.loads(pickle.dumps(layer)).gain == 2
    alive = weakref.ref(layer)
    del layer
    gc.collect()
    assert alive() is None


def test_what_each_step_passes_is_not_kept():
    op, kept = launching(lambda value: 1), weakref.WeakSet()
    for make in (lambda bias: lambda: bias, lambda bias: Config(bias.numpy()), lambda bias: {"layer": Layer(bias)}):
        for _ in range(20):
            kept.add(bias := torch.rand(1))
            op(X, make(bias))
    del bias
    gc.collect()
    assert len(kept) == 0


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_finds_its_objects_by_content(strict):
    op = launching(lambda options: options.gain)
    small, large = Options(), Options()
    small.gain, large.gain = 2, 100
    module = type("Model", (torch.nn.Module,), {"forward": lambda self, x: (op(x, small), op(x, large))})()
    torch.export.save(torch.export.export(module, (X,), strict=strict), file := io.BytesIO())
    file.seek(0)
    loaded = torch.export.load(file).module()
    small.gain, large.gain = 100, 2
    assert [y.item() for y in loaded(X)] == [2, 100]
    small.gain = 7
    with pytest.raises(LookupError, match="is not known in this process"):
        loaded(X)


def bump(layer):
    layer.steps += 1
    return layer.steps


@pytest.mark.parametrize(
    ("write", "read", "name"),
    [
        (bump, lambda layer: layer.steps, "steps"),
        (lambda layer: layer.stats.__setitem__("top", 5) or 1, lambda layer: layer.stats["top"], "top"),
    ],
)
def test_a_write_by_a_helper_to_what_the_graph_reads_is_refused(write, read, name):
    op, layer = launching(lambda layer: write(layer)), Layer()
    layer.stats = {"top": 1}
    with pytest.raises(Exception, match=f"holds `.*{name}.*`, which the op changes and the compiled code reads"):
        compiled(lambda x: op(x, layer) * read(layer), "aot_eager")(X)


def test_two_calls_with_one_object_are_not_merged():
    op, layer = launching(lambda layer: bump(layer)), Layer()
    weight = torch.ones(1, requires_grad=True)
    model = compiled(lambda x: (op(x, layer) * weight, op(x, layer) * weight), "aot_eager")
    assert [y.item() for y in model(X)] == [1, 2]


@dataclasses.dataclass
class Handle:
    open_ones: set

    def __del__(self):
        self.open_ones.clear()


class Attributes(dict):
    __getattr__ = dict.__getitem__


@dataclasses.dataclass(eq=False)
class Key:
    gain: int = 2


@BACKENDS
@pytest.mark.parametrize("make", [lambda: Handle({1}), lambda: Attributes(gain=2), Key])
def test_a_value_that_a_copy_cannot_stand_in_for_arrives_itself(backend, make):
    value = make()
    assert under(backend, launching(lambda given: given is value))(X, value).item() == 1


@BACKENDS
def test_a_builder_may_ask_whether_a_tensor_is_there(backend):
    model = under(backend, building(lambda value: 2 if value.bias is None else 3))
    assert [model(X, torch.nn.Linear(1, 1, bias)).item() for bias in (False, True)] == [2, 3]


def test_a_backward_follows_a_model_that_holds_tensors():
    op, layer = launching(lambda layer: layer.gain), Layer()
    op.register_autograd(
        lambda ctx, gradient: (gradient * ctx.layer.gain, None),
        setup_context=lambda ctx, inputs, output: setattr(ctx, "layer", inputs[1]),
    )
    model, x = compiled(lambda x: op(x, layer), "aot_eager"), torch.ones(1, requires_grad=True)
    for layer.gain in (2, 3):
        assert torch.autograd.grad(model(x), x)[0].item() == layer.gain


def test_a_shallow_copy_and_a_holder_of_layers_are_freed_with_their_kernels():
    op, layer, holder = building(lambda value: lambda x: x * value.gain), Layer(), Options()
    holder.stages = [Layer()]
    op(X, layer)
    twin = copy.copy(layer)
    op(X, twin), op(X, holder)
    references = weakref.ref(twin), weakref.ref(holder)
    del twin, holder
    gc.collect()
    assert [reference() for reference in references] == [None, None]


class Scaling:
    def __init__(self, weight):
        self.weight = weight

    def __call__(self, x):
        return x * self.weight


@pytest.mark.parametrize(
    "build",
    [
        lambda w: functools.partial(torch.mul, other=w),
        lambda w: Scaling(w.t()),
        lambda w: Scaling(w.numpy().max()),
        lambda w: Scaling(len(w.nonzero())),
        lambda w: Scaling(torch.allclose(w, w * 0)),
    ],
)
def test_a_builder_that_depends_on_a_tensors_values_is_refused(build):
    @jit_op(fresh_name(), build=build, outputs={"out": like("x")})
    def op(kernel, x: Tensor, w: Tensor, out):
        out.copy_(kernel(x))

    with pytest.raises(RuntimeError, match=r"the builder (keeps|reads the values of) `w`"):
        op(X, X)
