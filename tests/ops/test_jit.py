"""Building, and the ways a kernel's arguments differ from a schema's."""

import concurrent.futures
import functools
import os
import random
import threading
from typing import Optional

import pytest
import torch
from torch import Tensor
from torch._subclasses import FakeTensorMode

from compilecheck import Stream, jit_op, like
from compilecheck.ops import plan

from .support import compiled, fresh_name

X = torch.arange(6.0).view(2, 3)
BACKENDS = ["uncompiled", "eager", "aot_eager", "inductor"]


def under(backend, function, **options):
    return function if backend == "uncompiled" else compiled(function, backend, **options)


def scaling(builds, **options):
    def build(dtype, gain):
        assert not torch.compiler.is_dynamo_compiling()
        builds.append((dtype, gain))
        return lambda x, out, shift: torch.add(x * gain, shift, out=out)

    @jit_op(fresh_name(), **{"build": build, "outputs": {"out": like("x")}, **options})
    def scale(kernel, x: Tensor, out: Tensor, gain: int, shift: float = 0.0):
        kernel(x, out, shift)

    return scale


@pytest.mark.parametrize("backend", BACKENDS)
def test_one_build_for_each_dtype_and_value_that_the_builder_takes(backend):
    builds = []
    scale = scaling(builds)
    model = under(backend, lambda x, gain, shift: scale(x, gain, shift=shift))
    for x, gain, shift in [(X, 2, 0.0), (X[0], 2, 1.0), (X, 3, 1.0), (X.double(), 2, 1.0), (X, 2, 1.0)]:
        assert torch.equal(model(x, gain, shift), x * gain + shift)
    assert builds == [(torch.float32, 2), (torch.float32, 3), (torch.float64, 2)]


@pytest.mark.parametrize(("specialize", "count"), [(None, 1), ("rank", 2), ("shape", 3), ("layout", 4)])
def test_specializing(specialize, count):
    builds = []
    scale = scaling(builds, specialize=specialize)
    for x in (X, X[0], X.t(), X.t().contiguous()) * 2:
        scale(x, 2)
    assert len(builds) == count


def test_nothing_is_built_for_fake_tensors():
    builds = []
    scale = scaling(builds)
    assert scale(X.to("meta"), 2).shape == X.shape
    torch.export.export(type("Model", (torch.nn.Module,), {"forward": lambda self, x: scale(x, 2)})(), (X,))
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        assert scale(mode.from_tensor(X), 2).shape == X.shape
        for x in (mode.from_tensor(X), X):
            with pytest.raises(TypeError, match="needs real tensors"):
                scale.warm_up(x, 2)
    assert builds == []


def test_warming_up_builds_and_does_not_launch():
    events = []

    def build(x, device, stream):
        events.append(("build", x.shape, device, stream))
        x.zero_()  # as a compiler that launches what it builds
        return lambda x: events.append("launch") or x.add_(1)

    @jit_op(fresh_name(), build=build, returns="x")
    def step(kernel, x: Tensor, stream: Stream):
        kernel(x)

    x = X.clone()
    assert step.warm_up(x) is None
    assert (events, x._version) == ([("build", X.shape, X.device, 0)], 0)
    assert torch.equal(step(x), X + 1)
    assert events[1:] == ["launch"]


def test_warming_up_converts_arguments_as_a_call_does():
    builds = []

    @jit_op(fresh_name(), build=lambda gain, tile: builds.append((gain, tile)) or print, returns="x")
    def step(kernel, x: Tensor, gain: float, *, tile: list[int]): ...

    step.warm_up(X, 2, tile=(8, 8))
    step(X.clone(), 2, tile=(8, 8))
    assert repr(builds) == "[(2.0, [8, 8])]"


def test_a_builder_that_launches_writes_to_none_of_the_callers_tensors():
    def build(x, out):
        out.add_(x)
        return torch.Tensor.add_

    @jit_op(fresh_name(), build=build, outputs={"out": lambda x: torch.zeros_like(x)})
    def accumulate(kernel, x: Tensor, out):
        kernel(out, x)

    assert torch.equal(accumulate(X), X)


@pytest.mark.parametrize(
    ("build", "specialize", "count"),
    [(lambda x: [x.dtype], None, 1), (lambda x: [x.shape], None, 5), (lambda x: [len(x)], "dtype", 1)],
)
def test_a_builder_that_takes_a_tensor_runs_for_each_layout(build, specialize, count):
    kernels = []

    @jit_op(fresh_name(), build=build, specialize=specialize, outputs={"out": like("x")})
    def note(kernel, x: Tensor, out):
        kernels.append(kernel)

    for x in (X, X[0], X[1], X.t(), X.t().contiguous()) * 2:  # the second row is aligned otherwise than the first
        note(x)
    assert len(set(map(id, kernels))) == count


@pytest.mark.parametrize(
    ("build", "fault"),
    [(lambda x: [int(x.max() + 1)], "reads the values of"), (lambda x: lambda *_: x * 2, "keeps")],
)
def test_a_builder_that_depends_on_a_tensors_values_is_refused(build, fault):
    with pytest.raises(RuntimeError, match=f"the builder {fault} `x`"):
        scaling([], build=build)(X, 2)


def test_a_builder_keeps_the_keywords_of_its_partial():
    def build(dtype, gain):
        return lambda x, out, shift: out.fill_(dtype.itemsize * gain)

    assert scaling([], build=functools.partial(build, dtype=torch.int8))(X, 3)[0, 0] == 3


def test_variants_are_built_and_hooked_side_by_side():
    both = threading.Barrier(2, timeout=60)

    def build(gain):
        both.wait()
        return lambda x, out, shift: torch.mul(x, gain, out=out)

    scale = scaling([], build=build, post_load=lambda kernel: both.wait())
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        assert [y[0, 1].item() for y in pool.map(scale, [X, X], [2, 3])] == [2, 3]


def test_only_tensors_that_share_an_element_are_refused_when_one_is_copied():
    @jit_op(fresh_name(), mutates_args="total", contiguous=True)
    def add(total: Tensor, part: Tensor) -> None:
        flat(total).add_(flat(part))

    rng = random.Random(0)
    for _ in range(300):
        memory, places = torch.arange(40.0), torch.arange(40)
        views = [((2, 2), (rng.randint(4, 9), rng.randint(1, 3)), rng.randint(0, 12)) for _ in range(2)]
        total, part = (memory.as_strided(*view) for view in views)
        if torch.isin(*(places.as_strided(*view).flatten() for view in views)).any():
            with pytest.raises(RuntimeError, match="`total` and `part` overlap"):
                add(total, part)
        else:
            expected = total + part
            add(total, part)
            assert torch.equal(total, expected)


@pytest.mark.parametrize("backend", ["uncompiled", "inductor"])
def test_a_registered_kernel_has_the_layouts_of_the_launch(backend):
    @jit_op(fresh_name(), outputs={"out": like("x")}, mutates_args="total", contiguous=True)
    def step(x: Tensor, total: Tensor, out, gain: float = 2.0): ...

    @step.register_kernel("cpu")
    def _(x, total):
        flat(total).add_(flat(x))
        return x.t().contiguous().t()

    total = torch.zeros(2, 3)
    assert torch.equal(under(backend, lambda x, total: step(x.t(), total.t()) + 1)(X, total), X.t() + 1)
    assert torch.equal(total, X)


def test_outputs_have_the_layout_too():
    @jit_op(fresh_name(), outputs={"out": lambda x: torch.empty_like(x).t()}, contiguous=True)
    def reshape(x: Tensor, out):
        flat(out).copy_(flat(x))

    assert torch.equal(compiled(lambda x: reshape(x))(X), X.view(3, 2))


def test_threads_share_one_build():
    builds, arrived, results = [], threading.Semaphore(0), []

    def build():
        builds.append(all(arrived.acquire(timeout=60) for _ in range(8)))
        return lambda x, out, shift: out.copy_(x)

    scale = scaling([], build=build, post_load=lambda kernel: builds.append("hook"))

    def work():
        arrived.release()
        results.append((scale(X, 1).tolist(), list(builds)))

    threads = [threading.Thread(target=work) for _ in range(8)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == [(X.tolist(), [True, "hook"])] * 8


@pytest.mark.parametrize("backend", ["uncompiled", "inductor"])
def test_a_failed_build_raises_its_own_error_and_is_tried_again(backend):
    outcomes = [FileNotFoundError("no lld"), None, lambda x, out, shift: out.copy_(x)]

    def build():
        if isinstance(outcome := outcomes.pop(0), Exception):
            raise outcome
        return outcome

    scale = scaling([], build=build)
    model = under(backend, lambda x: scale(x, 1))
    with pytest.raises(FileNotFoundError, match="no lld"):
        model(X)
    with pytest.raises(RuntimeError, match="the builder returned None"):
        model(X)
    assert torch.equal(model(X), X)


def test_a_link_inputs_content_is_part_of_the_key(tmp_path, monkeypatch):
    library, builds = tmp_path / "gain.bc", []

    def build(links):
        builds.append(gain := int(open(links[0]).read()))  # noqa: SIM115
        return lambda x, out, shift: torch.mul(x, gain, out=out)

    scale = scaling([], build=build, links=library)
    with pytest.raises(FileNotFoundError, match=r"cannot read its link input.*gain.bc"):
        scale(X, 1)
    for gain, is_long_after in ((2, False), (3, True), (3, False), (2, True), (4, False)):
        before = library.stat().st_ctime_ns if library.exists() else None
        while not library.exists() or library.stat().st_ctime_ns == before:
            library.write_text(str(gain))
            os.utime(library, ns=(0, 0))
        monkeypatch.setattr(plan, "_TICK_NS", 0 if is_long_after else 10**12)
        assert torch.equal(scale(X, 1), X * gain)
    library.unlink()
    assert torch.equal(scale(X, 1), X * 4)
    assert builds == [2, 3, 4]


def flat(tensor):
    """As a kernel that ignores strides sees it."""
    return tensor.as_strided((tensor.numel(),), (1,))


@pytest.mark.parametrize("backend", BACKENDS)
def test_in_place_kernels_and_out_parameters(backend):
    @jit_op(
        fresh_name(), outputs={"sums": like("x", shape=lambda x: x.shape[:1])}, returns=("x", "sums"), contiguous=True
    )
    def add_and_sum(x: Tensor, sums, other: Tensor, *, stream: Stream):
        flat(x).add_(flat(other))
        torch.sum(x, 1, out=sums)
        return x

    def model(x, other):
        same, sums = add_and_sum(other=other.t(), x=x.t())
        return same * 2, sums

    x = X.clone()
    doubled, sums = under(backend, model, dynamic=backend == "aot_eager")(x, X * 10)
    assert torch.equal(x, X * 11)
    assert torch.equal(doubled, X.t() * 22)
    assert torch.equal(sums, x.sum(0))
    assert add_and_sum(x, X)[0] is x
    torch.library.opcheck(add_and_sum, (X.t().clone(), X.t()))


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_kernel_that_allocates_its_results(backend):
    @jit_op(fresh_name(), kernel=torch.neg, fake=like("x"), contiguous={"x": torch.channels_last})
    def negate(kernel, x: Tensor) -> Tensor:
        assert x.is_contiguous(memory_format=torch.channels_last)
        return kernel(x)

    x = torch.randn(2, 3, 4, 5)
    assert torch.equal(under(backend, lambda x: negate(x) + 1)(x), 1 - x)


@pytest.mark.parametrize("backend", ["uncompiled", "inductor"])
def test_optional_and_listed_tensors(backend):
    builds = []

    @jit_op(
        fresh_name(), build=lambda bias: builds.append(bias is None) or torch.Tensor.add_, returns="xs", contiguous=True
    )
    def shift(kernel, xs: list[Tensor], bias: Optional[Tensor] = None):  # noqa: UP045
        for x in xs:
            kernel(flat(x), 1 if bias is None else flat(bias))

    x, y = X.clone(), X.clone()
    assert torch.equal(under(backend, lambda x, y: shift(shift([x.t(), y.t()]), X.t())[1] + 0)(x, y), (2 * X + 1).t())
    assert torch.equal(x, 2 * X + 1)
    assert builds == [True, False]


def test_gradients_and_dynamic_shapes():
    scale = scaling([])
    scale.register_autograd(
        lambda ctx, grad: (scale(grad, ctx.gain), None, None),
        setup_context=lambda ctx, inputs, output: setattr(ctx, "gain", inputs[1]),
    )
    model = compiled(lambda x: scale(x, 3).sum(), dynamic=True)
    for size in (4, 9):
        x = torch.ones(size, requires_grad=True)
        with torch._dynamo.config.patch(error_on_recompile=True):
            model(x).backward()
        assert x.grad.tolist() == [3.0] * size


def test_an_op_without_tensor_inputs():
    @jit_op(
        fresh_name(),
        build=lambda device: torch.arange,
        outputs={"out": lambda count, device: torch.empty(count, device=device)},
    )
    def ramp(kernel, out, count: int, device: torch.device):
        kernel(count, out=out)

    assert compiled(lambda x: x + ramp(3, x.device))(X[0]).tolist() == [0, 2, 4]


def test_names_that_could_clash_with_ours(load):
    module = load(
        """
        from __future__ import annotations
        import torch
        from compilecheck import Constant, Stream, jit_op, like

        @jit_op("ops::clash", build=lambda device, dtype, t: (device, dtype, t), outputs={"result": like("self")})
        def clash(kernel, self: torch.Tensor, result: Unknown, device: int, dtype: Constant[str], t: float, s: Stream):
            assert kernel == (device, dtype, t) == (7, "it's", 0.5)
            result.copy_(self)
        """
    )
    assert torch.equal(module.clash(X, 7, "it's", 0.5), X)


def test_a_result_that_would_be_lost():
    @jit_op(fresh_name(), returns="x")
    def wrong(x: Tensor):
        return x + 1

    with pytest.raises(RuntimeError, match="returned a new tensor"):
        wrong(X.clone())


def launch(kernel, x: Tensor, out: Tensor, gain: int) -> None: ...
def untyped(kernel, x: Tensor, config) -> Tensor: ...
def unknown_type(kernel, x: Tensor, config: dict) -> Tensor: ...
def starred(kernel, *tensors: Tensor) -> Tensor: ...
def no_kernel(x: Tensor) -> Tensor: ...


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (launch, {}, "returns nothing and writes nothing"),
        (launch, {"outputs": {"y": like("x")}}, "`outputs` names `y`, which is none of: x, out, gain"),
        (launch, {"outputs": {"out": like("out")}}, r"like\('out'\) names `out`, which is none of: x, gain"),
        (launch, {"outputs": {"out": "x"}}, "describe an output with like"),
        (launch, {"outputs": {"out": like("x")}, "returns": "x"}, "leaves out the output `out`"),
        (launch, {"outputs": {"out": like("x")}, "fake": like("x")}, "no use for `fake`"),
        (launch, {"returns": "gain"}, "`returns` names `gain`"),
        (launch, {"mutates_args": ["y"]}, "`mutates_args` names `y`"),
        (launch, {"returns": "x", "contiguous": "gain"}, "`contiguous` names `gain`"),
        (launch, {"returns": "x", "specialize": "size"}, "one of dtype, rank, shape, layout"),
        (launch, {"returns": "x", "build": lambda arch: print}, "names `arch`, which is none of: x, out, gain, device"),
        (launch, {"returns": "x", "build": lambda *args: print}, "gets its arguments by name"),
        (launch, {"returns": "x", "kernel": print}, "either `build` or `kernel`"),
        (launch, {"returns": "x", "build": None, "kernel": None}, "compile-only"),
        (launch, {"returns": "x", "post_load": ["init"]}, "must be callable"),
        (untyped, {}, "`config` needs a type annotation"),
        (unknown_type, {}, r"no type for `config: dict`. Annotate it as `Constant\[...\]`"),
        (starred, {}, "fixed list of arguments"),
        (no_kernel, {}, "first parameter receives the kernel"),
        (torch.neg, {}, "has no signature"),
    ],
)
def test_mistakes_are_named_at_the_definition(function, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jit_op(fresh_name(), function, **{"build": lambda: print, **options})


@pytest.mark.gpu
def test_streams_and_graph_capture():
    streams, x = [], X.cuda()

    @jit_op(fresh_name(), build=lambda device: torch.neg, outputs={"out": like("x")})
    def negate(kernel, lengths: Tensor, x: Tensor, out, stream: Stream):
        streams.append(stream)
        kernel(x, out=out)

    with (
        pytest.raises(RuntimeError, match="while a CUDA graph is being captured"),
        torch.cuda.graph(torch.cuda.CUDAGraph()),
    ):
        negate(X, x + 1)
    negate.warm_up(X, x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out, capturing = negate(X, x), torch.cuda.current_stream()
    with torch.cuda.stream(side := torch.cuda.Stream()):
        negate(X, x)
    negate(X, x)
    assert streams == [capturing.cuda_stream, side.cuda_stream, 0]
    torch.cuda.synchronize()
    x += 1
    graph.replay()
    assert torch.equal(out, -x)
