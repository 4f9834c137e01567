import contextlib
import copy
import gc
import weakref

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import compilecheck
from compilecheck import adapting
from compilecheck.adapting import learning
from compilecheck.model.report import Mechanism, Obstacle

from ..ops.support import compiled, python
from . import gadgets
from .gadgets import disabled_gate, gate


@pytest.fixture(autouse=True)
def adapted():
    compilecheck.adapt(gadgets)
    torch._dynamo.reset()
    torch.manual_seed(0)
    adapting.take_called()


@pytest.fixture(params=[Mechanism.KEPT_GRAPH, Mechanism.SPLIT])
def mechanism(request, monkeypatch):
    """A Function is split only on a GPU, where CUDA graphs need that. This has it split on the CPU too."""
    monkeypatch.setattr(learning, "is_on_gpu", lambda tensor: request.param is Mechanism.SPLIT)
    return request.param


def leaf(*shape):
    return torch.randn(*shape, requires_grad=True)


def outcome(function, arguments):
    arguments = copy.deepcopy(arguments)
    output = function(*arguments)
    if output.requires_grad:
        output.backward(torch.linspace(-1, 2, output.numel()).view(output.shape))
    return output, arguments, [argument.grad for argument in arguments]


def agrees(function, *calls, backend="aot_eager", **options):
    graph = compiled(function, backend, **options)
    for arguments in calls:
        torch.testing.assert_close(outcome(graph, arguments), outcome(function, arguments))


def mechanisms():
    return {kernel.kernel.rpartition("gadgets.")[2]: kernel.mechanism for kernel in adapting.take_called()}


@pytest.mark.parametrize("backend", ["eager", "aot_eager", "inductor"])
def test_a_function_keeps_its_own_gradient(mechanism, backend):
    def twice(x, weight):
        return gate(gate(x, weight) * x, weight, 0.5).cos()

    agrees(twice, (leaf(4, 8), leaf(8)), (leaf(4, 8), torch.randn(8)), backend=backend)
    assert mechanisms() == {"Gate": mechanism}


def test_only_what_cannot_be_traced_is_opaque():
    graphs = []
    function = compiled(
        lambda x, w: gadgets.Traceable.apply(gate(x, w)), lambda graph, _: graphs.append(graph) or graph
    )
    function(leaf(4, 8), leaf(8))
    assert "tanh" in graphs[0].code
    assert list(mechanisms()) == ["Gate"]


def test_a_disabled_function_and_a_factory(mechanism):
    double, triple = gadgets.make_scale(2), gadgets.make_scale(3)
    agrees(lambda x, w: double(disabled_gate(x, weight=w)) * triple(x), (leaf(4, 8), leaf(8)))


def test_a_backward_that_writes_spoils_nothing_else(mechanism):
    def shared(x):
        hidden = x.sin()
        return gadgets.Thrifty.apply(hidden) + hidden.square()

    x = leaf(4, 8)
    expected = outcome(lambda x: 2 * x.sin().square(), (x,))
    torch.testing.assert_close(outcome(compiled(shared), (x,)), expected)
    assert mechanisms() == {"Thrifty": mechanism}


def test_an_object_on_ctx_keeps_the_graph_with_calls_outstanding(mechanism):
    function, inputs = compiled(lambda x: gadgets.Closure.apply(x * 2)[0]), [leaf(5), leaf(5)]
    for output, x in zip([function(x) for x in inputs], inputs, strict=True):
        output.sum().backward()
        torch.testing.assert_close(x.grad, 2 * (2 * x).cos())
    assert mechanisms() == {"Closure": Mechanism.KEPT_GRAPH}


def test_a_write_to_an_argument(mechanism):
    def halved(x):
        hidden = x.exp() + 1
        gadgets.Halve.apply(hidden)
        return hidden * x

    agrees(halved, (leaf(4, 8),))
    agrees(lambda x: gadgets.Halve.apply(x) + 1, (torch.randn(4, 8),))


def test_retain_graph(mechanism):
    x, weight = leaf(4, 8), leaf(8)
    with torch._functorch.config.patch(donated_buffer=False):
        loss = compiled(gate, "aot_eager")(x, weight).sum()
        first = torch.autograd.grad(loss, (x, weight), retain_graph=True)
        torch.testing.assert_close(torch.autograd.grad(loss, (x, weight)), first)
    torch.testing.assert_close(first, torch.autograd.grad(gate(x, weight).sum(), (x, weight)))


def test_a_checkpoint(mechanism):
    agrees(lambda x, w: checkpoint(gate, x, w, use_reentrant=False).sin(), (leaf(4, 8), leaf(8)))


@pytest.mark.parametrize("in_checkpoint", [False, True])
def test_random_calls_are_neither_merged_nor_drawn_again(mechanism, in_checkpoint):
    def product(x):
        return gadgets.Noise.apply(x) * gadgets.Noise.apply(x).detach(), gadgets.Noise.apply(x)

    x = torch.ones(64, requires_grad=True)
    function = (lambda x: checkpoint(product, x, use_reentrant=False)) if in_checkpoint else product
    both, third = compiled(function, "aot_eager")(x)
    torch.testing.assert_close(torch.autograd.grad(both.sum(), x)[0], both)
    assert not torch.allclose(both, third.square())


def test_symbolic_sizes_need_no_further_compile(mechanism):
    with torch._dynamo.config.patch(recompile_limit=2):
        agrees(lambda x, w: gate(x, w), *((leaf(rows, 8), leaf(8)) for rows in range(3, 9)), dynamic=True)
    obstacle = Obstacle.SYMBOLIC_SIZES if mechanism is Mechanism.SPLIT else Obstacle.ON_THE_CPU
    assert [kernel.rules_out_cuda_graphs for kernel in adapting.take_called()] == [obstacle]


def test_a_branch_on_values_outside_any_function():
    agrees(lambda x: gadgets.clipped(x) * 2, (leaf(4),), ((leaf(4) * 99).detach().requires_grad_(),))


def test_a_size_that_depends_on_values():
    agrees(lambda x: gadgets.positives(x).square().sum(), *((leaf(4, 8),) for _ in range(3)))


@pytest.mark.parametrize("first", [torch.ones(8), torch.linspace(0.1, 0.9, 8), torch.tensor([1.0, -1, 2, -2] * 2)])
def test_a_size_that_depends_on_values_shows_on_plain_examples(first):
    agrees(lambda x: gadgets.positives(x).square().sum(), (first,), (torch.linspace(-1, 2, 8),))


def test_autocast_reaches_the_adapted_code():
    with torch.autocast("cpu", torch.bfloat16):
        agrees(lambda x, w: gadgets.projected(x, w).float(), (leaf(4, 8), leaf(8, 8)))


def test_inference():
    layer, x = gadgets.Layer(), torch.randn(4, 8)
    with torch.inference_mode():
        torch.testing.assert_close(torch.compile(layer, fullgraph=True, backend="aot_eager")(x), layer(x))
    assert mechanisms() == {"Gate": Mechanism.NO_GRADIENT}


def test_a_strict_export():
    layer, x = gadgets.Layer(), torch.randn(4, 8)
    with torch.no_grad():
        torch.testing.assert_close(torch.export.export(layer, (x,), strict=True).module()(x * 2), layer(x * 2))


def test_a_write_through_a_view_that_a_helper_returns():
    agrees(lambda x: (gadgets.zero_first_(x), x + 1)[1], (torch.randn(4, 8),))
    with torch.inference_mode():
        agrees(lambda x: (gadgets.zero_first_(x), x + 1)[1], (torch.randn(4, 8),))


def test_a_returned_view_may_be_read_and_not_written():
    agrees(lambda x: gadgets.flat(x) * 2, (torch.randn(4, 8),))
    for writes in (lambda x: gadgets.flat(x).zero_().sum() + x, lambda x: (gadgets.flat(x), x.zero_())[0] + 1):
        with pytest.raises(torch._dynamo.exc.Unsupported, match="shares memory"):
            compiled(writes, "eager")(torch.randn(4, 8))


def test_a_result_that_breaks_the_contract_raises(monkeypatch):
    function, x = compiled(lambda x: gadgets.first_rows(x).sum(), "aot_eager"), torch.randn(4, 8)
    torch.testing.assert_close(function(x), x[:1].sum())
    monkeypatch.setitem(gadgets.SETTINGS, "rows", 3)
    with pytest.raises(RuntimeError, match=r"first_rows`: it gave torch.float32\[3, 8\]"):
        function(x)


def test_what_cannot_be_an_op_is_refused_by_name():
    with pytest.raises(torch._dynamo.exc.Unsupported, match=r"cannot compile `[\w.]*gadgets.describe`: it returns"):
        compiled(lambda x: (gadgets.describe(x), x + 1)[1], "eager")(torch.ones(3))


def test_double_backward_and_forward_mode_raise(mechanism):
    x, weight, function = leaf(4, 8), leaf(8), compiled(gate, "eager")
    with pytest.raises(RuntimeError, match=r"Gate`: an op cannot carry a double backward"):
        torch.autograd.grad(function(x, weight).sum(), x, create_graph=True)
    with forward_ad.dual_level(), pytest.raises(RuntimeError, match=r"forward.mode|jvp"):
        function(forward_ad.make_dual(x.detach(), torch.ones(4, 8)), weight.detach())


def test_what_a_call_keeps_goes_with_its_result():
    rules = []

    class Watched(gadgets.Closure):
        @staticmethod
        def forward(ctx, x):
            results = gadgets.Closure.forward(ctx, x)
            rules.append(weakref.ref(ctx.rule))
            return results

    function = compiled(lambda x: watched(x)[0] * 2, "aot_eager")
    watched = compilecheck.adapt(Watched).apply
    function(leaf(4))
    gc.disable()
    try:
        result = function(leaf(4))
        assert rules[-1]() is not None
        del result
        assert rules[-1]() is None
    finally:
        gc.enable()


def test_a_function_of_ones_own_as_a_decorator():
    @compilecheck.adapt
    def ranks(x):
        return gadgets.launch(lambda x: x.argsort().astype("float32"), x) if x.sum() > -99 else x

    agrees(lambda x: ranks(x.detach()) * x, (leaf(9),), (leaf(9),))


@pytest.mark.parametrize(
    ("what", "complaint"),
    [("no_such_kernels", "no such package"), ("fla-core", "no such package"), ("torch.nn", "cannot be"), (3, "int")],
)
def test_what_is_no_package_is_a_usage_error(what, complaint):
    with pytest.raises(compilecheck.UsageError, match=complaint):
        compilecheck.adapt(what)


def test_a_torch_without_a_hook_is_refused_at_once():
    done = python(
        "-c",
        "import compilecheck, pytest, torch._dynamo\n"
        "del torch._dynamo.variables.AutogradFunctionVariable.call_apply\n"
        "with pytest.raises(compilecheck.UsageError) as raised: compilecheck.adapt('json')\n"
        "print(raised.value)",
    )
    assert "adapt does not work with torch" in done.stdout


CACHED = """
import sys, torch, compilecheck
sys.path.insert(0, sys.argv[1])
compilecheck.adapt("gadgets")
import gadgets
gadgets.SETTINGS["rows"] = rows = int(sys.argv[2])
x = torch.randn(4, 8)
torch.testing.assert_close(torch.compile(lambda x: gadgets.first_rows(x), fullgraph=True)(x), x[:rows])
print(torch._dynamo.utils.counters["inductor"]["fxgraph_cache_hit"])
"""


def test_a_cached_graph_serves_a_later_process_with_the_same_contract(site, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    assert [python("-c", CACHED, site, rows).stdout.strip() for rows in (1, 1, 2)] == ["0", "1", "0"]


RANKS = """
import copy, os, sys, torch, compilecheck
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
sys.path.insert(0, sys.argv[1])
import gadgets

rank = int(bool(child := os.fork()))
dist.init_process_group("gloo", f"file://{sys.argv[2]}", rank=rank, world_size=2)
compilecheck.adapt("gadgets")
torch.manual_seed(0)
plain, batches = torch.nn.Sequential(gadgets.Layer(), gadgets.Layer()), torch.randn(2, 4, 8)
replicated, sharded = copy.deepcopy(plain), copy.deepcopy(plain)
plain(batches).square().mean().backward()

mesh = dist.device_mesh.init_device_mesh("cpu", (2,))
for layer in sharded:
    layer.forward = torch.compile(layer.forward, fullgraph=True, backend="aot_eager")
    fully_shard(layer, mesh=mesh)
replicated = torch.nn.parallel.DistributedDataParallel(torch.compile(replicated, fullgraph=True, backend="aot_eager"))
models = [replicated, fully_shard(sharded, mesh=mesh)]
for model in models[: 1 if torch.__version__ < "2.8" else 2]:  # there FSDP2 fails on gloo, even uncompiled
    model(batches[rank]).square().mean().backward()
    gradients = [getattr(weight.grad, "full_tensor", weight.grad.clone)() for weight in model.parameters()]
    torch.testing.assert_close(gradients, [weight.grad for weight in plain.parameters()])
dist.destroy_process_group()
sys.exit(child and os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
"""


def test_ddp_and_fsdp2_on_two_ranks(site, tmp_path):
    assert python("-c", RANKS, site, tmp_path / "store").returncode == 0


def test_trials_keep_masks_and_fractions_in_range(monkeypatch):
    strays = []
    monkeypatch.setattr(gadgets, "note_stray", lambda: strays.append(1))
    mask = (torch.arange(16) < torch.tensor([[1], [16], [9]])).float()
    agrees(gadgets.last_valid, (torch.randn(3, 16), mask, torch.rand(3)))
    assert not strays


@pytest.mark.parametrize("waits", [False, True])
def test_only_a_backwards_own_wait_rules_out_cuda_graphs(monkeypatch, waits):
    """The mode stands in for CUDA's notice that the host has waited for a value."""

    @contextlib.contextmanager
    def recording_syncs(noted):
        class Noting(TorchDispatchMode):
            def __torch_dispatch__(self, op, types, args=(), kwargs=None):
                noted.extend([op] * (torch.Tag.data_dependent_output in op.tags))
                return op(*args, **(kwargs or {}))

        with Noting():
            yield

    @compilecheck.adapt
    class Twice(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return gadgets.launch(lambda x: 2 * x, x)

        @staticmethod
        def backward(ctx, grad):
            return grad * (torch.tensor(2).item() if waits else 2)

    monkeypatch.setattr(learning, "is_on_gpu", lambda tensor: True)
    monkeypatch.setattr(learning.runtime, "recording_syncs", recording_syncs)
    agrees(lambda x: Twice.apply(x.sin()), (leaf(4, 8),))
    (kernel,) = adapting.take_called()
    assert (kernel.mechanism, kernel.rules_out_cuda_graphs) == (
        Mechanism.SPLIT,
        Obstacle.WAITS_FOR_THE_GPU if waits else None,
    )


def test_a_function_that_dynamo_traces_and_the_backend_refuses_becomes_an_op():
    @compilecheck.adapt
    class Twice(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * 2

        @staticmethod
        def backward(ctx, grad):
            return grad * 2

    def choosy(graph, inputs):
        assert "autograd_function_apply" not in graph.code
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    agrees(lambda x: Twice.apply(x).sin(), (leaf(4, 8),), backend=choosy)
    assert list(mechanisms().values()) == [Mechanism.KEPT_GRAPH]
