import functools
import subprocess
import threading

import pytest
import torch

from compilecheck import check, hoist


def compiled(function, **options):
    return torch.compile(function, fullgraph=True, backend="aot_eager", **options)


def probe():
    return subprocess.run(["true"], check=True).returncode


class Scale:
    def __init__(self, factor):
        self.factor = factor

    def __call__(self, x):
        return x * self.factor


def generated(factor):
    scope = {}
    exec(f"def scale(x): return x * {factor}", scope)
    return scope["scale"]


@pytest.mark.parametrize("make", [Scale, generated, lambda factor: lambda x: x * factor])
def test_a_callable_result_is_traced(make):
    @hoist
    def build(factor):
        probe()
        return make(factor)

    assert compiled(lambda x: build(2)(x) + build(3)(x))(torch.ones(2)).tolist() == [5, 5]


@pytest.mark.parametrize("make", [float, lambda n: torch.full((2,), float(n))])
def test_a_float_or_a_tensor_is_returned(make):
    value = hoist(lambda n: make(n + probe()))
    assert compiled(lambda x: x * value(2) + value(n=3))(torch.ones(2)).tolist() == [5, 5]


def test_it_runs_once_for_each_size_also_when_sizes_are_symbolic():
    widths = []

    @hoist
    def tile(width):
        widths.append(width + probe())
        return width // 2

    function = compiled(lambda x: x * tile(x.shape[-1]), dynamic=True)
    assert [function(torch.ones(n))[0].item() for n in (4, 6, 4, 8, 6)] == [2, 3, 2, 4, 3]
    assert widths == [4, 6, 8]


def test_each_module_gets_its_own_result():
    class Layer(torch.nn.Module):
        def __init__(self, gain):
            super().__init__()
            self.gain = gain

        @hoist
        def tuned(self):
            return self.gain + probe()

    function = compiled(lambda layer, x: x * layer.tuned())
    assert [function(Layer(gain), torch.ones(())).item() for gain in (1, 2)] == [1, 2]


def test_what_the_caller_reads_from_the_result_is_guarded():
    scale = Scale(2)
    current = hoist(lambda: (probe(), scale)[1])
    function = compiled(lambda x: x * current().factor)
    assert function(torch.ones(())).item() == 2
    scale.factor = 3
    assert function(torch.ones(())).item() == 3


def test_recheck_takes_the_lock_at_each_call_and_follows_a_change():
    lock, table, lookups = threading.Lock(), {"act": torch.neg}, []

    @hoist(recheck=True)
    def resolve(name):
        with lock:
            lookups.append(name)
            return table[name]

    function, x = compiled(lambda x: resolve("act")(x)), torch.tensor(-2.0)
    assert function(x).item() == 2
    lookups.clear()
    assert [function(x).item() for _ in range(3)] == [2, 2, 2]
    assert len(lookups) == 3
    table["act"] = torch.relu
    assert function(x).item() == 0


def test_a_cache_is_shared_with_uncompiled_calls():
    @hoist
    @functools.cache
    def arch():
        return probe() + 2

    assert arch() == 2
    assert compiled(lambda x: x * arch())(torch.ones(())).item() == 2
    assert arch.cache_info().misses == 1


def test_trace_finds_nothing_in_a_hoisted_function_even_behind_another_break():
    arch = hoist(lambda: probe() + 2)

    def fn(x):
        print("start")
        return x * arch()

    assert [finding.rule for finding in check(fn, (torch.ones(2),), backends=["eager"]).findings] == ["side-effect"]


def test_a_tensor_argument_is_refused():
    with pytest.raises(Exception, match="cannot hold a tensor"):
        compiled(lambda x: x * hoisted_length(x))(torch.ones(2))


hoisted_length = hoist(lambda x: len(x))


def test_a_descriptor_is_refused():
    with pytest.raises(TypeError, match="below that decorator"):
        hoist(classmethod(probe))
