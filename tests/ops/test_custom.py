"""What `custom_op` promises beyond behaving like torch's."""

import copy
import functools
import pickle
import sys
import threading
import weakref

import pytest
import torch
from torch import Tensor
from torch._dynamo.testing import CompileCounter
from torch._inductor.utils import run_and_get_code

import compilecheck
from compilecheck import custom_op, like

from ..support import trace
from .support import came_directly, compiled, fresh_name, python

X = torch.arange(6.0).view(2, 3)


def adding(amount, name=None, custom_op=custom_op, log=None):
    @custom_op(name or fresh_name(), mutates_args=())
    def add(x: Tensor) -> Tensor:
        if log is not None:
            log.append((came_directly(), torch.compiler.is_dynamo_compiling()))
        return x + amount

    add.register_fake(lambda x: torch.empty_like(x))
    return add


@pytest.mark.parametrize("options", [{}, {"mode": "reduce-overhead"}, {"dynamic": True}])
def test_generated_code_calls_the_kernel_directly(options):
    log = []

    @custom_op(fresh_name(), mutates_args=("out",))
    def fill(x: Tensor, out: Tensor, rows: int, gain: float = 1.0, *, shift: int = 0) -> None:
        log.append((came_directly(), False))
        out.copy_(x * rows * gain + shift)

    add = adding(1, log=log)

    def model(x):
        out = torch.empty_like(x)
        fill(add(x), out, x.shape[0], shift=5)
        return add(out)

    assert torch.equal(compiled(model, **options)(X), (X + 1) * 2 + 6)
    assert log == [(True, False)] * 3


def test_generated_code_for_other_ops_is_left_alone():
    ours, theirs = adding(1), adding(2, custom_op=torch.library.custom_op)
    _, (code,) = run_and_get_code(compiled(lambda x: theirs(ours(x))), X)
    assert f"= torch.ops.{theirs._namespace}.op.default(" in code
    assert f"= torch.ops.{ours._namespace}.op.default(" not in code


def test_each_overload_runs_its_own_kernel():
    name = fresh_name()
    plain, large = adding(2, name), adding(100, f"{name}.large")
    assert [y[0, 0].item() for y in compiled(lambda x: (plain(x), large(x)))(X)] == [2, 100]


def test_it_can_take_the_place_of_torchs(monkeypatch):
    monkeypatch.setattr(torch.library, "custom_op", custom_op)
    assert torch.equal(adding(1, custom_op=torch.library.custom_op)(X), X + 1)


def test_an_op_that_torch_defines_again_leaves_the_fast_path():
    ours = adding(1)
    ours(X)
    theirs = adding(2, ours._qualname, custom_op=torch.library.custom_op)
    assert torch.equal(theirs(X), X + 2)
    assert torch.equal(getattr(torch.ops, ours._namespace).op.default(X), X + 2)


def test_inside_a_branch_of_the_graph():
    add = adding(1)
    branching = compiled(lambda x: torch.cond(x.sum() > 0, lambda x: add(x), lambda x: add(add(x)), (x,)))
    assert torch.equal(branching(X), X + 1)
    assert torch.equal(branching(-X), 2 - X)


def test_the_body_is_not_traced_under_a_skipped_frame():
    log, counter = [], CompileCounter()
    add = adding(1, log=log)

    @torch.compiler.disable(recursive=False)
    def skipped(x):
        return add(x) + getattr(torch.ops, add._namespace).op.default(x)

    assert torch.equal(torch.compile(lambda x: skipped(x).sin(), backend=counter)(X), (2 * X + 2).sin())
    assert log == [(True, False)] * 2
    assert counter.op_count == 1


def test_a_body_may_compile_and_call_other_ops():
    add = adding(1)
    inner = compiled(lambda x: add(x) * 2, "eager")

    @custom_op(fresh_name(), mutates_args=())
    def outer(x: Tensor) -> Tensor:
        return inner(x)

    assert torch.equal(outer(X), (X + 1) * 2)


def test_many_ops_do_not_share_a_recompile_limit():
    for amount in range(20):
        assert torch.equal(torch.compile(adding(amount), backend="eager", fullgraph=True)(X), X + amount)


def test_a_wrapper_around_an_op_is_not_skipped():
    add = adding(1)
    wrapper = functools.wraps(add)(lambda x: add(x) * 2)
    assert torch.equal(torch.compile(wrapper, backend="eager", fullgraph=True)(X), (X + 1) * 2)


def test_with_own_code():
    def in_double(function):
        @compilecheck.with_own_code
        @functools.wraps(function)
        def wrapper(x, scale=1, *, shift=0):
            return function(x.double()) * scale + shift

        return wrapper

    for name in "sin cos tan exp abs neg relu tanh sigmoid sqrt".split():  # noqa: SIM905
        wrapped = in_double(getattr(torch, name))
        assert torch.equal(torch.compile(wrapped, backend="eager", fullgraph=True)(X), getattr(torch, name)(X.double()))
        assert (wrapped.__name__, wrapped.__wrapped__) == (name, getattr(torch, name))
    with pytest.raises(TypeError, match="not partial"):
        compilecheck.with_own_code(functools.partial(print))


def test_defining_an_op_again():
    name = fresh_name()
    first = adding(1, name)
    models = [compiled(lambda x: first(x), backend) for backend in ("eager", "inductor")]
    for amount in (1, 2, 3):
        latest = adding(amount, name) if amount > 1 else first
        for call in (first, latest, *models, getattr(torch.ops, name.partition("::")[0]).op):
            assert torch.equal(call(X), X + amount)


@pytest.mark.parametrize("by_name", [False, True])
def test_a_new_backward_or_fake_recompiles(by_name):
    add, counter = adding(0), CompileCounter()
    op = getattr(torch.ops, add._namespace).op if by_name else add
    model, unrelated = compiled(lambda x: op(x).sum() * op(x).shape[0]), compiled(lambda x: x + 1, counter)
    for factor in (2.0, 3.0, 4.0):
        add.register_autograd(functools.partial(lambda ctx, grad, factor: grad * factor, factor=factor))
        x = X.clone().requires_grad_()
        model(x).backward()
        assert x.grad[0, 0] == 2 * factor
        unrelated(X)
    assert counter.frame_count == 1
    add.register_fake(lambda x: x.new_empty(7))
    assert compiled(lambda x: add(x).shape[0] * x, "eager")(X)[0, 1] == 7


PROGRAM = """
import sys, torch, compilecheck
from torch._dynamo.utils import counters
import helpers, late

@compilecheck.custom_op("cached::inner", mutates_args=())
def inner(x: torch.Tensor) -> torch.Tensor:
    return x.to(helpers.dtype()).clone()
inner.register_fake(lambda x: torch.empty_like(x, dtype=helpers.dtype()))

@compilecheck.custom_op("cached::outer", mutates_args=())
def outer(x: torch.Tensor) -> torch.Tensor:
    return x * {gain}
outer.register_fake(compilecheck.like("x"))
@outer.register_autograd
def backward(ctx, grad):
    from late import SLOPE
    return torch.ops.cached.inner(grad).float() * float(SLOPE)

x = torch.ones(4, requires_grad=True)
y = torch.compile(lambda x: outer(x).sum(), fullgraph=True)(x)
y.backward()
print(y.item(), x.grad[0].item(), counters["aot_autograd"]["autograd_cache_hit"])
"""


def test_another_process_uses_the_cached_graph_unless_the_op_has_changed(write, tmp_path):
    def run(gain=1, slope=2, dtype="float32"):
        write("late.py", f"import numpy\nSLOPE = numpy.float32({slope})")
        write("helpers.py", f"import torch\ndef dtype():\n    return torch.{dtype}\n")
        write("main.py", PROGRAM.format(gain=gain).replace("cached", namespace))
        return python("main.py").stdout.split()

    namespace = fresh_name().partition("::")[0]
    assert run() == ["4.0", "2.0", "0"]
    assert run(gain=5) == ["20.0", "2.0", "1"]
    assert run(slope=3) == ["4.0", "3.0", "0"]
    assert run(dtype="float64") == ["4.0", "2.0", "0"]


def test_one_line_fakes():
    @custom_op(fresh_name(), mutates_args=())
    def top(x: Tensor, w: Tensor, k: int = 2) -> tuple[Tensor, Tensor, Tensor]:
        return x + 1, x.topk(k).indices, x.to(w.dtype).contiguous()

    indices = like("x", shape=lambda x, k: (*x.shape[:-1], k), dtype=torch.int64)
    top.register_fake((like("x"), indices, like("x", dtype="w", contiguous=True)))
    torch.library.opcheck(top, (X.t(), X.double()))
    with pytest.raises(ValueError, match=r"like\('y'\) names `y`, which is none of: x, w, k"):
        top.register_fake(like("y"))


def test_a_fake_for_a_list():
    op = custom_op(fresh_name(), lambda x: [x + 1], mutates_args=(), schema="(Tensor x) -> Tensor[]")
    op.register_fake([like("x")])
    assert torch.equal(compiled(lambda x: op(x)[0], "aot_eager")(X), X + 1)


@pytest.mark.filterwarnings("ignore:Warning only once")
@pytest.mark.skipif(torch.__version__ < "2.13", reason="torch refuses a second kernel")
def test_a_kernel_that_another_library_replaces():
    op = custom_op(fresh_name(), lambda x: x + 1, mutates_args=(), schema="(Tensor x) -> Tensor", device_types="cpu")
    assert torch.equal(op(X), X + 1)
    with torch.library._scoped_library(op._namespace, "FRAGMENT") as library:
        library.impl("op", lambda x: x + 100, "CPU")
        assert torch.equal(op(X), X + 100)
    assert torch.equal(op(X), X + 1)


def test_each_device_keeps_its_own_kernel():
    @custom_op(fresh_name(), mutates_args=(), device_types=["cpu", "cuda"])
    def add(x: Tensor) -> Tensor:
        return x + 1

    add.register_kernel("cuda", lambda x: x + 2)
    assert torch.equal(add(X), X + 1)
    assert torch.equal(add(X.clone().requires_grad_()), X + 1)


@pytest.mark.parametrize("count", [1, 3])
def test_the_wrong_number_of_results(count):
    op = custom_op(fresh_name(), lambda x: (x + 1,) * count, mutates_args=(), schema="(Tensor x) -> (Tensor, Tensor)")
    with pytest.raises(RuntimeError, match=f"returned {count} values, and its schema has 2"):
        op(X)


def test_a_builtin_as_the_kernel():
    op = custom_op(fresh_name(), torch.neg, mutates_args=(), schema="(Tensor x) -> Tensor")
    assert torch.equal(op(X), -X)


def test_calls_keep_no_references():
    def kernel(x, others, sizes, gain, fails):
        if fails:
            raise KeyError
        return x + 1, [x + 2]

    schema = "(Tensor x, Tensor?[] others, int[] sizes, float gain=0.5, *, bool fails) -> (Tensor, Tensor[])"
    op, x, size = custom_op(fresh_name(), kernel, mutates_args=(), schema=schema), X.clone(), 10**9
    before = sys.getrefcount(x), sys.getrefcount(size)
    for _ in range(100):
        first, (second,) = op(x, [x, None], (size,), size, fails=False)
        for wrong in ({"fails": True}, {"fails": False, "unknown": size}):
            with pytest.raises((KeyError, RuntimeError)):
                op(x, [x], [size], size, **wrong)
    results = weakref.ref(first), weakref.ref(second)
    del first, second, wrong
    assert (sys.getrefcount(x), sys.getrefcount(size)) == before
    assert [result() for result in results] == [None, None]


def test_threads_have_their_own_modes():
    add, wrong = adding(torch.nn.Parameter(torch.ones(()))), []

    def work(needs_grad):
        x = X.clone().requires_grad_(needs_grad)
        wrong.extend(needs_grad for _ in range(500) if add(x).requires_grad != needs_grad)

    threads = [threading.Thread(target=work, args=(bool(number % 2),)) for number in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert wrong == []


def test_copies_are_the_op_itself():
    add = adding(1)
    assert copy.deepcopy([add])[0] is copy.copy(add) is pickle.loads(pickle.dumps(add)) is add


def test_importing_loads_no_dynamo_typer_or_rich():
    program = """
import sys, torch
from compilecheck import Constant, custom_op, jit_op, like

def double(x: torch.Tensor) -> torch.Tensor:
    return x * 2

def scale(x: torch.Tensor, out, by: Constant[dict]):
    torch.mul(x, by["gain"], out=out)

x = custom_op("light::double", double, mutates_args=())(torch.ones(()))
print(jit_op("light::scale", scale, outputs={"out": like("x")})(x, {"gain": 3}).item())
print([name for name in ("torch._dynamo", "torch._inductor", "typer", "rich") if name in sys.modules])
"""
    assert python("-W", "error", "-c", program, cold=True).stdout.split() == ["6.0", "[]"]


def test_trace_takes_our_ops_as_torchs(write):
    write(
        "m.py",
        """
        import ctypes, dataclasses, torch, compilecheck
        from compilecheck import Constant, like

        @dataclasses.dataclass
        class Config:
            gain: int

        @compilecheck.custom_op("traced::plain", mutates_args=())
        def plain(x: torch.Tensor) -> torch.Tensor:
            return x + ctypes.c_int(1).value

        @compilecheck.jit_op("traced::built", build=lambda: print or ctypes.c_int, outputs={"out": like("x")})
        def built(kernel, x: torch.Tensor, out, config: Constant[Config]):
            out.copy_(x + ctypes.c_int(config.gain).value)

        def good(x):
            return built(x, Config(2)).sin()

        def bad(x):
            y = good(x)
            print(y)
            return plain(good(y))

        def example_inputs():
            return (torch.randn(4),)
        """,
    )
    good, op, bad = trace("m:good", "m:plain", "m:bad", "--backend", "aot_eager").values()
    assert (good["outcome"], good["findings"]) == ("pass", [])
    assert [finding["rule"] for finding in op["findings"]] == ["missing-fake"]
    found = [(finding["rule"], finding["location"]["line"], finding["library"]) for finding in bad["findings"]]
    assert found == [("side-effect", 21, None), ("missing-fake", 22, None)]
