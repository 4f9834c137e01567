"""Hoisted functions that read or write the program's state, and how long their results live."""

import dataclasses
import functools
import gc
import itertools
import pathlib
import random
import subprocess
import types
import weakref

import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounter

from compilecheck import hoist

from .support import compiled

X = torch.ones(1)
TILE = 0
records_reads = pytest.mark.skipif(torch.__version__ < "2.8", reason="this torch does not record where it read a value")


def aot(function, **options):
    return compiled(function, "aot_eager", **options)


@dataclasses.dataclass
class Tuner:
    gain: int = 2
    table: dict = dataclasses.field(default_factory=dict)

    @hoist
    def tuned(self, size):
        if size not in self.table:
            self.table[size] = self.gain * size
        return self.table[size]


class Layer(torch.nn.Module):
    def __init__(self, gain=2):
        super().__init__()
        self.gain, self.steps, self.weight = gain, 0, torch.nn.Parameter(torch.ones(1))

    @property
    def in_effect(self):
        return self.gain if self.training else 1

    @hoist
    def scale(self):
        return self.in_effect * self.weight.shape[0]

    @hoist
    def norm(self):
        return self.weight.norm().item()

    @hoist
    def kernel(self):
        return lambda x: x * self.gain

    @hoist
    def count(self):
        self.steps += 1
        return self.steps

    @hoist
    def set_up(self):
        self.tile = self.gain * 10


def test_a_method_follows_what_it_reads_and_nothing_else():
    counter, layer = CompileCounter(), Layer()
    model = compiled(lambda layer, x: x * layer.scale(), counter)
    for layer.steps in range(3):
        assert model(layer, X).item() == model(Layer(), X).item() == 2
    assert counter.frame_count == 1
    assert (model(layer.eval(), X).item(), model(layer.train(), X).item(), model(Layer(5), X).item()) == (1, 2, 5)


def test_a_method_that_reads_a_tensor_follows_any_write_to_it():
    model, layer = aot(lambda layer, x: x * layer.norm()), Layer()
    for value in (1, 2, 3):
        layer.weight.data.fill_(value)
        assert model(layer, X).item() == value


@pytest.mark.parametrize("dynamic", [None, True])
def test_a_closure_over_one_layer_does_not_stand_in_for_another(dynamic):
    model, first, second = aot(lambda layer, x: layer.kernel()(x), dynamic=dynamic), Layer(2.0), Layer(2.0)
    model(first, X)
    first.gain = 3.0
    assert (model(second, X).item(), model(first, X).item()) == (2, 3)


def test_a_method_fills_the_cache_in_its_own_object():
    counter, tuner = CompileCounter(), Tuner()
    model = compiled(lambda x: x * tuner.tuned(len(x)), counter)
    assert [model(torch.ones(size))[0].item() for size in (2, 3, 2, 3)] == [4, 6, 4, 6]
    assert (tuner.table, counter.frame_count) == ({2: 4, 3: 6}, 2)
    tuner.gain = 5
    tuner.table.clear()
    assert model(torch.ones(2))[0].item() == 10


def test_a_method_that_assigns_runs_for_each_object_and_each_change():
    model, first, second = aot(lambda layer, x: (layer.set_up(), x * layer.tile)[1]), Layer(), Layer()
    for layer, gain in ((first, 2), (second, 2), (first, 3), (first, 2)):
        layer.gain = gain
        assert model(layer, X).item() == layer.tile == gain * 10


def test_a_counter_is_right_once_and_then_refused():
    model, layer = aot(lambda layer, x: x * layer.count()), Layer()
    assert model(layer, X).item() == layer.steps == 1
    with pytest.raises(Exception, match=r"`Layer.count` changes what it reads from its arguments each time"):
        model(layer, X)


@hoist
def set_tile():
    global TILE
    TILE = 3


def ensure_tile():
    if not TILE:
        set_tile()


@pytest.fixture
def _without_tile(monkeypatch):
    monkeypatch.setitem(globals(), "TILE", 0)


@records_reads
@pytest.mark.usefixtures("_without_tile")
@pytest.mark.parametrize("kind", ["global", "helper", "attribute", "closure", "dict"])
def test_lazy_set_up_is_seen_by_the_call_that_starts_it(kind):
    layer, tile, table = Layer(0.3), None, {}
    fill = hoist(lambda key: table.update({key: 3}))

    @hoist
    def assign():
        nonlocal tile
        tile = 3

    def by_global(x):
        if not TILE:
            set_tile()
        return x * TILE

    def by_attribute(x):
        if not hasattr(layer, "tile"):
            layer.set_up()
        return x * layer.tile

    def by_closure(x):
        if tile is None:
            assign()
        return x * tile

    def by_dict(x):
        if "a" not in table:
            fill("a")
        return x * table["a"]

    functions = {"global": by_global, "attribute": by_attribute, "closure": by_closure, "dict": by_dict}
    model = aot(functions.get(kind, lambda x: (ensure_tile(), x * TILE)[1]))
    assert [model(X).item() for _ in range(2)] == [3, 3]


@pytest.mark.usefixtures("_without_tile")
def test_set_up_that_comes_before_any_reading():
    tile = 0

    @hoist
    def assign():
        nonlocal tile
        tile = 4

    assert aot(lambda x: (set_tile(), assign(), x * TILE * tile)[2])(X).item() == 12


def keeps_the_old_value(x):
    before = TILE
    set_tile()
    return x * before


def uses_the_old_value(x):
    x = x + TILE
    if not TILE:
        set_tile()
    return x


def does_more_in_the_branch(x):
    if not TILE:
        x = x * 2
        set_tile()
    return x


def assigns_first(x):
    global TILE
    TILE = 5
    return x * get_tile()


get_tile = hoist(lambda: TILE)


@pytest.mark.usefixtures("_without_tile")
@pytest.mark.parametrize("function", [keeps_the_old_value, uses_the_old_value, does_more_in_the_branch, assigns_first])
def test_an_order_that_a_graph_cannot_keep_is_refused(function):
    with pytest.raises(Exception, match=r"the hoisted function .* `TILE`, which the compiled code"):
        aot(function)(X)


def test_only_a_pending_write_that_the_function_would_see_is_refused():
    def assigns(layer, x, name):
        setattr(layer, name, 3)
        return x * layer.scale()

    def writes_the_weight(layer, x):
        layer.weight.detach().add_(x)
        return x * layer.norm()

    assert aot(assigns)(Layer(), X, "steps").item() == 2
    with pytest.raises(Exception, match=r"uses `layer.gain`, which the compiled code changes"):
        aot(assigns)(Layer(), X, "gain")
    with pytest.raises(Exception, match=r"uses `layer.*weight.*`, which the compiled code changes"):
        aot(writes_the_weight)(Layer(), X)


def test_a_write_to_a_container_of_the_compiled_code_is_refused():
    fill = hoist(lambda sizes: sizes.append(2))

    def model(x):
        fill(sizes := [])
        return x * len(sizes)

    with pytest.raises(Exception, match=r"the argument `sizes` of the hoisted function .* has changed that copy"):
        aot(model)(X)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_a_result_that_is_written_is_new_for_each_call_unless_it_is_cached(backend):
    zeros, shared = hoist(lambda: torch.zeros(1)), hoist(functools.cache(lambda: torch.zeros(1)))
    model = compiled(lambda x: (zeros().add_(x) + zeros(), shared().add_(x) * 1, zeros()), backend)
    for call in range(1, 4):
        fresh, total, returned = model(X)
        assert (fresh.item(), total.item(), returned.item()) == (1, call, 0)
        returned += 9


def test_a_container_or_object_that_the_caller_edits_is_new_for_each_call():
    load = hoist(lambda: ({"gain": 2}, Tuner()))

    def model(x):
        options, tuner = load()
        tuner.gain += 1
        return x * options.pop("gain") * tuner.gain

    model = aot(model)
    assert [model(X).item() for _ in range(12)] == [6] * 12


def test_it_runs_once_for_equal_arguments_despite_a_graph_break():
    runs = []
    probe = hoist(lambda tuner: runs.append(tuner.gain) or tuner.gain)

    def model(x, tuner):
        x = x * probe(tuner) * probe(tuner)
        torch._dynamo.graph_break()
        return x + 1

    model = torch.compile(model, backend="eager")
    assert [model(X, Tuner(gain)).item() for gain in (2, 2, 3, 2)] == [5, 5, 10, 5]
    assert runs == [2, 3]


def test_a_cache_that_is_cleared_by_any_name():
    gains = [2]
    cached = functools.cache(lambda: gains[-1])
    gain = hoist(cached)
    model = aot(lambda x: x * gain())
    model(X)
    gains.append(3)
    assert model(X).item() == 2
    cached.cache_clear()
    assert model(X).item() == 3


def test_random_numbers_are_not_drawn_twice():
    def outcome(prepare):
        draw = hoist(functools.cache(lambda: torch.rand(1) + random.random()))
        model = prepare(lambda x: x * draw())
        torch.manual_seed(0), random.seed(0)
        return [(model(X).item(), torch.rand(1).item(), random.random()) for _ in range(2)]

    assert outcome(aot) == outcome(lambda function: function)


def test_it_runs_with_the_programs_default_device_and_not_as_compiled_code():
    seen = []
    probe = hoist(lambda: seen.append((torch.empty(0).device.type, torch.compiler.is_compiling())))
    with torch.device("meta"):
        aot(lambda x: (probe(), x + 1))(X)
    assert seen == [("meta", False)]


class Unavailable(Exception):
    pass


@pytest.mark.parametrize(
    "error", [FileNotFoundError(2, "no nvcc"), Unavailable("no driver"), subprocess.CalledProcessError(7, "no nvcc")]
)
def test_the_caller_gets_an_error(error):
    @hoist
    def probe():
        raise error

    def catching(x):
        try:
            return x * probe()
        except (OSError, Unavailable, subprocess.SubprocessError):
            return x * 7

    assert torch.compile(catching, backend="eager", fullgraph=torch.__version__ >= "2.8")(X).item() == 7
    with pytest.raises(type(error), match="no "):
        torch.compile(lambda x: x * probe(), backend="eager")(X)


@pytest.mark.parametrize(
    ("make", "use"),
    [
        (lambda: np.full(1, 2.0), lambda array: torch.from_numpy(array)),
        (lambda: torch.tensor([torch.nan]), lambda tensor: tensor.nan_to_num(2)),
        (lambda: Tuner(), lambda tuner: tuner.gain),
        (lambda: lambda: 2, lambda function: function()),
        (lambda: pathlib.Path("a"), lambda path: 2 if path is not None else 0),
    ],
)
def test_recheck_takes_a_new_but_equal_result_without_compiling_again(make, use):
    counter, probe = CompileCounter(), hoist(recheck=True)(make)
    model = compiled(lambda x: x * use(probe()), counter)
    assert ([model(X).item() for _ in range(3)], counter.frame_count) == ([2] * 3, 1)


@pytest.mark.parametrize("method", [Layer.scale, Layer.kernel, hoist(recheck=True)(lambda layer: layer.weight)])
def test_a_layer_is_freed_while_its_graph_is_kept(method):
    model, layer = aot(lambda layer, x: (method(layer), x + 1)[1]), Layer()
    model(layer, X), model(layer, X)
    weight = weakref.ref(layer.weight)
    del layer
    gc.collect()
    assert weight() is None
    assert model(Layer(), X).item() == 2


def test_a_result_is_freed_with_its_graph():
    made = weakref.WeakSet()
    table = hoist(lambda: made.add(tensor := torch.ones(1)) or tensor)
    aot(lambda x: x * table())(X)
    assert len(made) == 1
    torch._dynamo.reset()
    gc.collect()
    assert len(made) == 0


def test_a_cache_is_not_filled_by_a_call_that_takes_another_graph():
    class Packing(Layer):
        @hoist
        def pack(self):
            if self.packed is None:
                self.packed = self.weight.detach().clone()
            return self.packed

    model, layer = aot(lambda layer, x: x * (layer.weight if layer.training else layer.pack())), Packing()
    for epoch in range(3):
        layer.train().packed = None
        model(layer, X)
        layer.weight.data.fill_(epoch)
        assert model(layer.eval(), X).item() == epoch


def test_a_lazy_buffer_gets_the_size_of_its_own_call():
    class Lazy(Layer):
        @hoist
        def buffer(self, size):
            if not hasattr(self, "made"):
                self.made = torch.full((1,), size)
            return self.made

    counter = CompileCounter()
    model = compiled(lambda layer, x: x * layer.buffer(len(x)), counter)
    assert [model(Lazy(), torch.ones(size))[0].item() for size in (2, 7, 2, 2)] == [2, 7, 2, 2]
    assert counter.frame_count == 2


def test_a_later_run_is_inside_the_callers_with_block():
    probe = hoist(recheck=True)(lambda: 1 + torch.is_autocast_enabled("cpu") + 10 * torch.is_grad_enabled())

    def model(x):
        with torch.autocast("cpu", enabled=False), torch.no_grad():
            return x * probe()

    model = aot(model)
    with torch.autocast("cpu"):
        assert [model(X).item() for _ in range(3)] == [1] * 3


@pytest.mark.parametrize("make", [lambda: (n for n in (2, 3)), lambda: reversed([2, 3])])
def test_an_iterator_is_new_for_each_call(make):
    tiles = hoist(make)

    def model(x):
        for tile in tiles():
            x = x * tile
        return x

    model = torch.compile(model, backend="eager")
    assert [model(X).item() for _ in range(3)] == [6] * 3


@pytest.mark.parametrize(
    ("make", "draw"),
    [
        (itertools.count, next),
        (random.Random, lambda source: source.random()),
        (np.random.default_rng, lambda source: source.random()),
        (torch.Generator, lambda source: torch.rand(1, generator=source).item()),
    ],
)
def test_a_generator_in_an_argument_counts_as_a_counter(make, draw):
    layer, drawn = Layer(), hoist(lambda layer: draw(layer.source))
    layer.source, model = make(), aot(lambda x: x * drawn(layer))
    model(X)
    with pytest.raises(Exception, match="changes what it reads from its arguments each time"):
        model(X)


def test_it_follows_a_weak_reference_and_a_view_of_a_dict():
    layer, parent, options = Layer(), Tuner(), {"gain": 1}
    layer.parent, layer.options = weakref.ref(parent), types.MappingProxyType(options)
    gain = hoist(lambda layer: layer.parent().gain * layer.options["gain"])
    model = aot(lambda x: x * gain(layer))
    for parent.gain, options["gain"] in ((2, 1), (3, 1), (3, 5)):
        assert model(X).item() == parent.gain * options["gain"]


def test_the_caller_catches_an_error_whose_constructor_takes_other_arguments():
    class BuildError(RuntimeError):
        def __init__(self, arch, log):
            super().__init__(f"{arch}: {log}")

    @hoist
    def build():
        raise BuildError("sm90", "no nvcc")

    def model(x):
        try:
            return x * build()
        except BuildError:
            return x * 7

    assert torch.compile(model, backend="eager")(X).item() == 7


@pytest.mark.parametrize("strict", [True, False])
def test_an_export_gives_it_real_sizes_and_tensors(strict):
    if strict and torch.__version__ < "2.8":
        pytest.skip("a strict export refuses any tensor that is no input, parameter or buffer")
    table = hoist(functools.cache(lambda size: gc.collect() * 0 + torch.arange(float(size))))
    module = type("Model", (torch.nn.Module,), {"forward": lambda self, x: x + table(x.shape[0])})()
    x, shapes = torch.ones(3), ({0: torch.export.Dim.AUTO},)
    program = torch.export.export(module, (x,), dynamic_shapes=shapes, strict=strict)
    assert program.module()(x).tolist() == module(x).tolist() == [1, 2, 3]


def test_a_result_goes_with_the_newer_of_two_models_and_with_one_in_a_list():
    base, fuse = Layer(), hoist(lambda base, adapters: lambda x: x * base.gain * adapters[0].gain)
    model = aot(lambda base, adapters, x: fuse(base, adapters)(x))
    for gain in (3, 4):
        adapters = [Layer(gain)]
        assert model(base, adapters, X).item() == 2 * gain
        adapter = weakref.ref(adapters.pop())
        gc.collect()
        assert adapter() is None
