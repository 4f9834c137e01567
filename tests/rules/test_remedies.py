"""Each fault is named by its cause, and following the remedy to the letter mends it."""

import pytest
import torch

import compilecheck

HEAD = "import numpy as np\nimport torch\nimport compilecheck\nfrom torch.utils.checkpoint import checkpoint\n"
CASES = {
    "default": (
        """
@torch.library.custom_op("ops::shift", mutates_args=())
def shift(x: torch.Tensor, *, by: int = 1) -> torch.Tensor:
    return x + by
shift.register_fake(lambda x, *, by: torch.empty_like(x))
def fn(x):
    return shift(x, by=1)
""",
        ("missing-fake", "Write `by=1` in the fake"),
        [("x, *, by:", "x, *, by=1:")],
    ),
    "symbolic": (
        """
library = torch.library.Library(__name__, "DEF")
library.define("shift(Tensor x, int[] steps, SymInt other) -> Tensor")
library.impl("shift", lambda x, steps, other: x + sum(steps), "CPU")
torch.library.register_fake(f"{__name__}::shift", lambda x, steps, other: torch.empty_like(x), lib=library)
def fn(x, step=0):
    return torch.ops.example.shift(x, [step + 1, 2], 3)
MORE = [(torch.ones(4, 4), step) for step in range(2, 12)]
""",
        ("recompile", "Write `SymInt steps`"),
        [("int[] steps", "SymInt[] steps")],
    ),
    "float": (
        """
@torch.library.custom_op("ops::cool", mutates_args=())
def cool(x: torch.Tensor, heat: float) -> torch.Tensor:
    return x / heat
cool.register_fake(lambda x, heat: torch.empty_like(x))
def fn(x, is_warm=False, heat=0.5):
    return cool(x + is_warm if is_warm else x, heat)
MORE = [(torch.ones(4, 4), is_warm, heat + 0.5) for heat in range(1, 8) for is_warm in (False, True)]
""",
        ("recompile", "take `heat` as a tensor"),
        [
            ("heat: float", "heat: torch.Tensor"),
            ("heat + 0.5", "torch.tensor(heat + 0.5)"),
            ("=0.5", "=torch.ones(())"),
        ],
    ),
    "offset": (
        """
@torch.library.custom_op(f"{__name__}::raise_", mutates_args=("x",))
def raise_(x: torch.Tensor) -> None:
    x.add_(1)
def fn(x):
    logits = x.sin()
    raise_(logits[-1])
    return logits
""",
        ("wrong-result", "with `compilecheck.custom_op`"),
        [("torch.library.custom_op", "compilecheck.custom_op")],
    ),
    "autocast": (
        """
@torch.library.custom_op(f"{__name__}::project", mutates_args=())
def project(x: torch.Tensor) -> torch.Tensor:
    return x @ x.T
project.register_fake(lambda x: x.new_empty(len(x), len(x)))
def fn(x):
    with torch.autocast("cpu", torch.bfloat16):
        return project(x).float()
""",
        ("wrong-result", "torch.library.register_autocast("),
        [("def fn", 'torch.library.register_autocast(f"{__name__}::project", "cpu", torch.bfloat16)\ndef fn')],
    ),
    "underflow": (
        """
def fn(x):
    small = x.half() * 1e-4
    return small * small * 1e4
""",
        ("wrong-result", "Compute that part in float32"),
        [("x.half()", "x.float()")],
    ),
    "counter": (
        """
class Decoder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.position, self.cache = 0, torch.zeros(32, 4)
    def forward(self, x, position=0):
        self.cache[self.position] = x[0]
        self.position += 1
        return self.cache[: self.position].sum(0)
fn = Decoder()
MORE = [(torch.ones(4, 4), position) for position in range(1, 12)]
""",
        ("recompile", "pass it as an argument"),
        [("self.position", "position")],
    ),
    "returned": (
        """
library = torch.library.Library(__name__, "DEF")
library.define("fill(Tensor x, Tensor(a!) out) -> Tensor(a!)")
library.impl("fill", lambda x, out: out.copy_(x), "CPU")
library.impl("fill", lambda x, out: out, "Meta")
def fn(x):
    out = torch.empty_like(x)
    out = torch.ops.example.fill(x, out)
    return out + 1
""",
        ("backend-failure", "Drop that return"),
        [
            ("-> Tensor(a!)", "-> ()"),
            ("copy_(x)", "copy_(x) is out and None"),
            (": out,", ": None,"),
            ("out = torch.ops", "torch.ops"),
        ],
    ),
    "checkpoint": (
        """
@torch.library.custom_op("ops::noise", mutates_args=())
def noise(x: torch.Tensor) -> torch.Tensor:
    return torch.rand_like(x)
noise.register_fake(lambda x: torch.empty_like(x))
def fn(x):
    return checkpoint(lambda x: x * noise(x.detach()), x, use_reentrant=False)
GRAD = True
""",
        ("wrong-result", "tags=(torch.Tag.nondeterministic_seeded,)"),
        [("mutates_args=()", "mutates_args=(), tags=(torch.Tag.nondeterministic_seeded,)")],
    ),
    "address": (
        """
SUMS = {}
@torch.library.custom_op("ops::center", mutates_args=())
def center(x: torch.Tensor) -> torch.Tensor:
    return x[0] - SUMS.setdefault(x.data_ptr(), (x, x.sum()))[1]
center.register_fake(lambda x: x.new_empty(x.shape[1]))
def fn(x):
    return center(x * center(x * 2))
""",
        ("wrong-result", "cache by the address of `x`"),
        [("SUMS.setdefault(x.data_ptr(), (x, x.sum()))[1]", "x.sum()")],
    ),
    "shared": (
        """
@torch.library.custom_op("ops::turn", mutates_args=("out",))
def turn(x: torch.Tensor, out: torch.Tensor) -> None:
    for row in range(len(x)):
        out[row] = x[row - 1]
def fn(x):
    turn(x.clone(), x)
    return x + 1
""",
        ("wrong-result", "`x` and `out` share memory"),
        [("    for row", "    x = x.clone()\n    for row")],
    ),
    "first use": (
        """
OPS = []
def get_op():
    if not OPS:
        @torch.library.custom_op("ops::twice", mutates_args=())
        def twice(x: torch.Tensor) -> torch.Tensor:
            return x * 2
        twice.register_fake(lambda x: torch.empty_like(x))
        OPS.append(twice)
    return OPS[0]
def fn(x):
    return get_op()(x)
""",
        ("other-break", "put `@compilecheck.hoist` on `get_op`"),
        [("def get_op", "@compilecheck.hoist\ndef get_op")],
    ),
    "inner gradient": (
        """
def fn(x):
    return torch.autograd.grad(x.sin().sum(), x, create_graph=True)[0].square().sum()
GRAD = True
""",
        (
            "other-break",
            "trace_autograd_ops = True" if hasattr(torch._dynamo.config, "trace_autograd_ops") else "torch.func",
        ),
        [
            (
                "torch.autograd.grad(x.sin().sum(), x, create_graph=True)[0]",
                "torch.func.grad(lambda x: x.sin().sum())(x)",
            )
        ],
    ),
}
UNDER_INDUCTOR = ("offset", "underflow", "checkpoint", "address", "shared")


def check(module, name):
    x = torch.randn(4, 4, generator=torch.Generator().manual_seed(0)).requires_grad_(hasattr(module, "GRAD"))
    backends = ("eager", "aot_eager", *["inductor"] * (name in UNDER_INDUCTOR))
    return compilecheck.check(module.fn, (x,), more_calls=getattr(module, "MORE", ()), backends=backends)


@pytest.mark.parametrize("name", CASES)
def test_the_remedy_works(load, name):
    if name == "underflow" and torch.__version__ < "2.13":
        pytest.skip("inductor's C++ ignores `emulate_precision_casts`")
    source, (rule, remedy), edits = CASES[name]
    report = check(load(HEAD + source), name)
    errors = [finding for finding in report.findings if finding.severity.value == "error"]
    if not errors and name in ("returned", "shared", "counter"):
        pytest.skip("this torch release compiles it correctly")
    assert [finding.rule for finding in errors] == [rule], report
    assert remedy in errors[0].remedy
    if name == "checkpoint":
        assert report.result.backends["inductor"].status.value == "fail"
    if name == "checkpoint" and torch.__version__ < "2.8":
        pytest.skip("this torch release's `custom_op` takes no tags")
    for old, new in edits:
        source = source.replace(old, new)
    assert check(load(HEAD + source), name)


def test_a_whole_training_step_lists_the_breaks_of_its_backward(load):
    module = load("""
        import torch

        class Noisy(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                return x * 2

            @staticmethod
            def backward(ctx, grad):
                print("backward")
                return grad * 2

        model = torch.nn.Linear(2, 2)
        optimizer = torch.optim.Adam(model.parameters())

        def fn(x):
            print("forward")
            Noisy.apply(model(x)).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
    """)
    findings = compilecheck.check(module.fn, (torch.ones(2),), backends=["eager"], quick=True).findings
    advice = {finding.location.line: finding.remedy for finding in findings}
    assert {11, 18, 19, 20} <= advice.keys()
    assert all(advice[line].startswith("Compile the function that computes the loss") for line in (19, 20))


def test_a_function_without_a_backward_compiles_for_inference():
    class ForwardOnly(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x * 2

        @staticmethod
        def backward(ctx, grad):
            raise NotImplementedError

    def fn(x):
        return ForwardOnly.apply(x) + 1

    args = (torch.ones(2, requires_grad=True),)
    (finding,) = compilecheck.check(fn, args, backends=["eager"], quick=True).findings
    assert "in a backward" in finding.message
    assert "--no-grad" in finding.remedy
    with torch.no_grad():
        assert compilecheck.check(fn, args, backends=["eager"]).passed
