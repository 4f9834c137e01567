"""Each op is made twice, by torch and by us, and the two must not be told apart."""

import contextlib
import copy
import enum
import math
from collections.abc import Sequence
from typing import Optional

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import Tensor
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils._python_dispatch import TorchDispatchMode

from .support import MAKERS, came_directly, compiled, fresh_name

WEIGHT = torch.nn.Parameter(torch.tensor(3.0))


def described(value):
    """Everything about a value that an op could get wrong, as plain data."""
    if isinstance(value, list | tuple):
        return type(value).__name__, [described(item) for item in value]
    if not isinstance(value, Tensor):
        return type(value).__name__, repr(value)
    has_values = type(value) in (Tensor, torch.nn.Parameter) and not value.is_meta
    version = None if value.is_inference() else value._version
    values = repr(value.detach().to_dense().tolist()) if has_values else None
    return type(value).__name__, value.dtype, value.shape, value.requires_grad, value.is_conj(), version, values


def outcome(scenario, *arguments):
    try:
        return described(scenario(*arguments))
    except Exception as error:
        return type(error)


class Ops:
    """One op of each style."""

    def __init__(self, custom_op):
        self.seen, self.direct = [], []

        @custom_op(fresh_name(), mutates_args=())
        def scale(x: Tensor, gain: float = 2.0) -> Tensor:
            self.note(x, gain)
            return (x * gain * WEIGHT).view(x.shape)

        @custom_op(fresh_name(), mutates_args=("out",))
        def scale_into(x: Tensor, out: Tensor) -> None:
            self.note(x, out)
            out.copy_(x * WEIGHT)

        def keep_gain(ctx, inputs, output):
            ctx.gain = inputs[1]

        scale.register_fake(lambda x, gain=2.0: torch.empty_like(x))
        scale.register_autograd(lambda ctx, grad: (scale(grad, ctx.gain), None), setup_context=keep_gain)
        self.scale, self.scale_into = scale, scale_into

    def note(self, *arguments):
        self.seen.append(described(arguments))
        self.direct.append(came_directly())

    def both(self, x):
        out = torch.zeros_like(x)
        self.scale_into(x, out)
        return self.scale(x), out, x


def values(**options):
    return torch.tensor([[1.0, -2.0], [0.5, 4.0]], **options)


def under(context):
    def scenario(ops):
        x = values()
        with context():
            return ops.both(x)

    return scenario


def on(make):
    return lambda ops: ops.both(make())


class Logged(Tensor):
    calls = 0

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        cls.calls += "test_" in str(func)
        return super().__torch_function__(func, types, args, kwargs)


def function_subclass(ops):
    Logged.calls = 0
    return ops.both(values().as_subclass(Logged)), Logged.calls


def mode_of(base, method):
    def scenario(ops):
        met = []

        def record(self, func, types, args=(), kwargs=None):
            met.append(func in (ops.scale._opoverload, ops.scale_into._opoverload))
            return func(*args, **(kwargs or {}))

        x = values()
        with type("Recording", (base,), {method: record})():
            return ops.both(x), sum(met)

    return scenario


def gradients(ops):
    x = values(requires_grad=True)
    (first,) = torch.autograd.grad(ops.scale(x * x, 5.0).sum(), x, create_graph=True)
    first.sum().backward()
    return first, x.grad


def default_left_out(ops):
    x = values(requires_grad=True)
    result = ops.scale(x)
    return torch.autograd.grad(result.sum(), x), type(result.grad_fn).__name__.startswith("GeneratedBackwardFor_test")


def without_gradients(ops):
    x = torch.nn.Parameter(values())
    with torch.no_grad():
        ops.scale_into(values(), x)
        return ops.both(x)


def saved_tensor_overwritten(ops):
    x, saved = values(requires_grad=True), values()
    loss = (x * saved).sum()
    ops.scale_into(values(), saved)
    loss.backward()


def result_changed_in_place(ops):
    """A view that was made under `no_grad` could not be."""
    bias = values(requires_grad=True)
    ops.scale(values()).add_(bias).sum().backward()
    return bias.grad


def inference_tensor():
    with torch.inference_mode():
        return values()


def inference_tensors(ops):
    with torch.inference_mode():
        return ops.both(values())


def fake(real_inputs):
    def scenario(ops):
        x = values()
        with FakeTensorMode(allow_non_fake_inputs=True) as mode:
            return ops.both(x if real_inputs else mode.from_tensor(x))

    return scenario


def batched(ops):
    ops.scale.register_vmap(lambda info, dims, x, gain=2.0: (ops.scale(x, gain) + 100, dims[0]))
    return torch.vmap(ops.scale)(values())


def dual_numbers(ops):
    with forward_ad.dual_level():
        return tuple(forward_ad.unpack_dual(ops.scale(forward_ad.make_dual(values(), values()))))


def autocast_rule(ops):
    ops.scale.register_autocast("cpu", torch.bfloat16)
    with torch.autocast("cpu"):
        inside = ops.scale(values())
    return inside, ops.scale(values())


def profiled(ops):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        ops.both(values())
    return sorted({event.name.partition("::")[2] for event in profile.events() if event.name.startswith("test_")})


def count_in(graph):
    return str(graph).count("test_") > 0


def jit_traced(ops):
    traced = torch.jit.trace(lambda x: ops.scale(x), values())
    return traced(values() + 1), count_in(traced.graph)


def fx_traced(trace):
    def scenario(ops):
        graph = trace(lambda x: ops.scale(x))
        return graph(values() + 1), count_in(graph.graph)

    return scenario


def exported(strict):
    def scenario(ops):
        module = type("Model", (torch.nn.Module,), {"forward": lambda self, x: ops.both(x)})()
        program = torch.export.export(module, (values(),), strict=strict)
        return program.module()(values() + 1), program.run_decompositions().module()(values()), count_in(program.graph)

    return scenario


def compiled_with(backend):
    def scenario(ops):
        def step(x, state):
            ops.scale_into(x.detach(), state)
            return ops.scale(x.sin()) + 1

        x, state = values(requires_grad=True), values()
        result = compiled(step, backend)(x, state)
        result.sum().backward()
        ops.seen.clear()  # buffers that inductor has not filled yet
        return result, state, x.grad

    return scenario


def other_kernel(ops):
    ops.scale.register_kernel("cpu")(lambda x, gain=2.0: x + gain)
    results = [ops.scale(values())]
    with ops.scale.set_kernel_enabled("cpu", enabled=False):
        results.append(ops.scale(values()))
    torch.library.register_kernel(ops.scale, "cpu", lambda x: x + 7)
    return *results, ops.scale(values())


def kernel_from_a_library(key):
    def scenario(ops):
        library = torch.library.Library(ops.scale._namespace, "FRAGMENT")
        library.impl("op", lambda x, gain=2.0: x + 1000, key)
        overridden = ops.scale(values())
        library._destroy()
        return overridden, ops.scale(values())

    return scenario


def dispatch_rule(ops):
    ops.scale.register_torch_dispatch(TwoTensor, lambda *_: values() + 50)
    return ops.scale(TwoTensor(values(), values()))


def same_tensor_twice(ops):
    x = values()
    ops.scale_into(x, x)
    return x


DIRECT = {
    "plain": on(values),
    "transposed": on(lambda: values().t()),
    "empty": on(lambda: torch.empty(0, 3)),
    "no dimensions": on(lambda: torch.tensor(2.0)),
    "complex": on(lambda: values(dtype=torch.complex64)),
    "no_grad": under(torch.no_grad),
    "parameters under no_grad": without_gradients,
    "inference mode": under(torch.inference_mode),
    "inference tensors": inference_tensors,
    "autocast without a rule": under(lambda: torch.autocast("cpu")),
    "default device": under(lambda: torch.device("cpu")),
    "saved tensor overwritten": saved_tensor_overwritten,
    "result changed in place": result_changed_in_place,
    "gradients": gradients,
    "gradients with a default": default_left_out,
    "same tensor twice": same_tensor_twice,
    "function mode": mode_of(TorchFunctionMode, "__torch_function__"),
    "dispatch mode": mode_of(TorchDispatchMode, "__torch_dispatch__"),
}
OTHERS = {
    "no backward": on(lambda: values(requires_grad=True)),
    "inference tensor outside the mode": on(inference_tensor),
    "function subclass": function_subclass,
    "dispatch subclass": on(lambda: TwoTensor(values(), values())),
    "dispatch rule": dispatch_rule,
    "meta": on(lambda: values(device="meta")),
    "fake": fake(real_inputs=False),
    "fake mode": fake(real_inputs=True),
    "conjugate": on(lambda: (values() * 1j).conj()),
    "negative": on(lambda: (values() * 1j).conj().imag),
    "sparse": lambda ops: ops.scale(values().to_sparse()),
    "vmap": batched,
    "vmap without a rule": lambda ops: torch.vmap(ops.scale)(values()),
    "functorch grad": lambda ops: torch.func.grad(lambda x: ops.scale(x).sum())(values()),
    "functionalize": lambda ops: torch.func.functionalize(lambda x: ops.scale(x))(values()),
    "dual numbers": dual_numbers,
    "autocast rule": autocast_rule,
    "profiler": profiled,
    "jit.trace": jit_traced,
    "make_fx": fx_traced(lambda function: make_fx(function)(values())),
    "symbolic_trace": fx_traced(torch.fx.symbolic_trace),
    "export": exported(strict=False),
    "strict export": exported(strict=True),
    **{backend: compiled_with(backend) for backend in ("eager", "aot_eager", "inductor")},
    "other kernel": other_kernel,
    **{f"{key} kernel from a library": kernel_from_a_library(key) for key in ("CPU", "AutogradCPU")},
}
MAY_FAIL = ("saved tensor overwritten", "sparse", "functorch grad", "dual numbers", "jit.trace")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", {**DIRECT, **OTHERS})
def test_contexts(name):
    scenario, results = {**DIRECT, **OTHERS}[name], {}
    for maker, custom_op in MAKERS.items():
        ops = Ops(custom_op)
        ops.both(values())  # so that anything remembered from a plain call would show
        del ops.direct[:]
        results[maker] = outcome(scenario, ops), ops.seen
    assert results["ours"] == results["torch"]
    assert name in MAY_FAIL or not isinstance(results["ours"][0], type)
    assert name not in DIRECT or all(ops.direct)
    ops.scale_into(values(), values())
    assert ops.direct[-1]


def make_both(function, **options):
    return {maker: custom_op(fresh_name(), function, **options) for maker, custom_op in MAKERS.items()}


class Level(enum.IntEnum):
    HIGH = 2


X = values()
SCALARS = [
    None, True, 0, -3, 2**62, -(2**62), -(2**63), 2**63, 2**70, 1.5, -0.0, math.nan, 1j, "", "cpu", "é", "\ud800", b"x",
    torch.float16, torch.device("cpu"), Level.HIGH, np.int64(3), np.float32(0.5), torch.tensor(2), X, object,
]  # fmt: skip
ANY_VALUE = st.one_of(
    st.sampled_from([*SCALARS, torch.Size([2, 3]), range(2)]),
    *(st.lists(st.sampled_from(pool), max_size=3).map(kind)
      for pool in (SCALARS, [1, 2], [0.5, 2], [X, None], [True]) for kind in (list, tuple)),
)  # fmt: skip
TYPES = [
    "Tensor", "Tensor?", "Tensor[]", "Tensor?[]", "Tensor[]?", "int", "SymInt", "int?", "int[]", "int[2]", "SymInt[]",
    "SymInt[]?", "float", "float?", "float[]", "bool", "bool[]", "Scalar", "Scalar[]", "str", "str?", "str[]",
    "ScalarType", "ScalarType?", "Device", "Device?", "Layout", "MemoryFormat", "complex",
]  # fmt: skip


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("type_", TYPES)
def test_any_value_as_an_argument_or_a_result(type_):
    seen, given_back = [], []

    def takes(x, value):
        seen.append(described(value))
        return x + 1

    def returns(x):
        seen.append("ran")
        return copy.copy(given_back[0])

    taking = make_both(takes, mutates_args=(), schema=f"(Tensor x, {type_} value) -> Tensor")
    returning = make_both(returns, mutates_args=(), schema=f"(Tensor x) -> {type_}")

    def run(op, *arguments):
        seen.clear()
        return outcome(op, *arguments), list(seen)

    @settings(max_examples=80, derandomize=True, deadline=None, database=None)
    @given(ANY_VALUE)
    def agree(value):
        given_back[:] = [value]
        assert run(taking["ours"], X, value) == run(taking["torch"], X, value)
        assert run(returning["ours"], values()) == run(returning["torch"], values())

    agree()


def test_ways_of_passing_arguments():
    def kernel(
        x: Tensor,
        bias: Optional[Tensor] = None,  # noqa: UP045 (torch 2.7 knows no other spelling)
        gain: float = 0.5,
        dtype: torch.dtype = torch.float64,
        *,
        mode: str = "sum",
        axes: Sequence[int] | None = None,
    ) -> Tensor:
        seen.append(described([x, bias, gain, dtype, mode, axes]))
        direct.append(came_directly())
        return x + 1

    ops, seen, direct = make_both(kernel, mutates_args=()), [], []
    keywords = {"x": X, "bias": X, "gain": 3.0, "dtype": torch.int8, "mode": "max", "axes": (0, 1), "other": 1}

    @settings(max_examples=200, derandomize=True, deadline=None, database=None)
    @given(st.integers(0, 5), st.lists(st.sampled_from(list(keywords)), unique=True))
    def agree(count, names):
        results = []
        for op in ops.values():
            seen.clear()
            args, kwargs = list(keywords.values())[:count], {name: keywords[name] for name in names}
            results.append((outcome(lambda: op(*args, **kwargs)), list(seen)))  # noqa: B023
        assert results[0] == results[1]
        assert not seen or direct[-1]

    agree()


def test_a_kernel_gets_its_own_defaults():
    def kernel(*args, **kwargs):
        seen.append((described(args[1:]), described(list(kwargs.items()))))
        return args[0] + 1

    schema = "(Tensor x, float a=1, Scalar b=2, ScalarType c=float16, int[] d=[1], *, str e='e', int f=3) -> Tensor"
    ops, seen = make_both(kernel, mutates_args=(), schema=schema), []
    choices = {"a": [1, 2.0], "b": [2, 2.0], "c": [torch.half, torch.int8], "d": [(1,), [2]], "e": "ef", "f": [3, 4]}

    @settings(max_examples=200, derandomize=True, deadline=None, database=None)
    @given(st.fixed_dictionaries({}, optional={name: st.sampled_from(values) for name, values in choices.items()}))
    def agree(keywords):
        for op in ops.values():
            op(X, **keywords)
        assert seen[-1] == seen[-2]

    agree()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("device_types", [None, "cpu"])
@pytest.mark.parametrize("key", ["CPU", "CompositeExplicitAutograd", "AutogradCPU", "Autograd", "BackendSelect"])
def test_a_kernel_that_is_registered_later_as_from_cpp(key, device_types):
    def scenario(op):
        results = [op(X)]
        library = torch._C._dispatch_library("IMPL", op._namespace, key, "kernels.cpp", 1)
        library.impl("op", key, lambda x: x.detach() + 100, False)
        results.append(op(X))
        library.reset()
        return *results, op(X)

    ops = make_both(lambda x: x + 1, mutates_args=(), schema="(Tensor x) -> Tensor", device_types=device_types)
    assert described(scenario(ops["ours"])) == described(scenario(ops["torch"]))


def test_the_line_that_defined_an_op_is_kept_for_its_fake():
    ops = make_both(lambda x: x + 1, mutates_args=(), schema="(Tensor x) -> Tensor")
    source = torch._library.simple_registry.singleton.find(ops["ours"]._qualname).fake_impl.kernel.source
    assert source.startswith(f"{__file__}:")


ALIASES = {
    "itself": lambda x, others: x,
    "view": lambda x, others: x[1:],
    "detached slice": lambda x, others: x[1:].detach(),
    "data": lambda x, others: x.data,
    "item of a list": lambda x, others: others[1].view(-1),
    "pair": lambda x, others: ((y := x + 1), y[0]),
    "pair with an input": lambda x, others: (x + 1, x),
    "list": lambda x, others: [x + 1, x],
}


@pytest.mark.parametrize("context", [contextlib.nullcontext, torch.inference_mode])
@pytest.mark.parametrize("name", ALIASES)
def test_an_alias_raises_and_the_kernel_runs_once(name, context):
    returns = "(Tensor, Tensor)" if "pair" in name else "Tensor[]" if name == "list" else "Tensor"

    def kernel(x, others):
        runs.append(1)
        return ALIASES[name](x, others)

    for op in make_both(kernel, mutates_args=(), schema=f"(Tensor x, Tensor[] others) -> {returns}").values():
        runs = []
        with context(), pytest.raises(RuntimeError, match="may not alias"):
            op(values(), [values(), values()])
        assert runs == [1]


@pytest.mark.parametrize("result", [None, X, (X + 1, 2), [X + 1, 2], (X + 1, 2.5), (2, X), 5])
@pytest.mark.parametrize("returns", ["()", "Tensor", "(Tensor, int)", "(Tensor, float)", "(Tensor?, SymInt)"])
def test_results_of_another_shape(returns, result):
    ops = make_both(lambda x: result, mutates_args=("x",), schema=f"(Tensor(a!) x) -> {returns}")
    assert outcome(ops["ours"], values()) == outcome(ops["torch"], values())


def test_versions_of_optional_and_listed_tensors():
    def kernel(x: Tensor, one: Optional[Tensor], many: list[Tensor]) -> None:  # noqa: UP045
        pass

    def scenario(op):
        x, one, many = values(), values(), [values(), values()]
        op(x, one, many)
        op(x, None, many[:1])
        op(x, x, [x, x])
        return x, one, many

    for mutated in (("one", "many"), "unknown"):
        ops = make_both(kernel, mutates_args=mutated)
        assert described(scenario(ops["ours"])) == described(scenario(ops["torch"]))


def test_an_error_in_the_kernel_leaves_the_thread_as_it_was():
    def kernel(x: Tensor) -> Tensor:
        raise KeyError("the kernel's own")

    for op in make_both(kernel, mutates_args=()).values():
        with pytest.raises(KeyError, match="the kernel's own"):
            op(values())
        assert (WEIGHT * 2).grad_fn


def test_devices():
    def plain(x: Tensor) -> Tensor:
        return x + 1

    def factory(count: int, device: torch.device) -> Tensor:
        return torch.ones(count, device=device)

    for function, devices, arguments in (
        (plain, "cuda", (X,)),
        (plain, ["cuda", "cpu"], (X,)),
        (plain, [], (X,)),
        (factory, None, (2, torch.device("cpu"))),
        (factory, ["cpu", "cuda"], (2, torch.device("cpu"))),
    ):
        ops = make_both(function, mutates_args=(), device_types=devices)
        assert outcome(ops["ours"], *arguments) == outcome(ops["torch"], *arguments)


@pytest.mark.skipif(not hasattr(torch.Tag, "inplace"), reason="needs a torch with Tag.inplace")
def test_tags():
    def double_(x: Tensor) -> Tensor:
        return x.mul_(2)

    ops = make_both(double_, mutates_args=("x",), tags=(torch.Tag.inplace,))
    assert described(ops["ours"](values())) == described(ops["torch"](values()))


@pytest.mark.parametrize(
    ("function", "options"),
    [
        (lambda x: x, {"mutates_args": ()}),
        (lambda x: x, {"mutates_args": ("x",), "schema": "(Tensor x) -> Tensor"}),
        (lambda x: x, {"mutates_args": (), "schema": "(Tensor x"}),
        (lambda x: x, {"mutates_args": (), "schema": "(Tensor x) -> Tensor", "misspelt": 1}),
    ],
)
def test_definitions_that_are_refused(function, options):
    ours, theirs = (outcome(lambda: make(fresh_name(), function, **options)) for make in MAKERS.values())  # noqa: B023
    assert isinstance(ours, type)
    assert ours is theirs


def test_opcheck():
    ops = Ops(MAKERS["ours"])
    for op, arguments in ((ops.scale, (values(requires_grad=True), 3.0)), (ops.scale_into, (values(), values()))):
        assert set(torch.library.opcheck(op, arguments).values()) == {"SUCCESS"}
