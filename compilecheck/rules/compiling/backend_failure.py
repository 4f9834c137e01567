import dataclasses
from collections.abc import Sequence

from ...model.audit import FailsAlone, NoOpCalled
from ...model.code import Frame
from ...model.events import BackendRaised, BackendRan, Event, TargetLoaded, each, last
from ...model.phrases import gist, joined
from ...model.report import Finding
from ..paths import OCCASIONS, call_path, location_in
from ..rule import Family, Rule

RULE = Rule(
    id="backend-failure",
    family=Family.COMPILING,
    summary="Dynamo captures the graph, but compiling or running it raises or crashes.",
    why="""
        The first backend to fail says where to look. `eager` only replays the captured graph. `aot_eager` also
        removes mutation and traces the backward pass on fake tensors, which tests each op's schema, fake and
        backward. `inductor` also generates and builds code, which tests the toolchain and each fake's strides.
    """,
    remedy="""
        Under `aot_eager`, make sure that each custom op has a backward where gradients are needed, and that the
        backward calls only torch operations and other custom ops. Under `inductor`, compare each fake with what
        its op really returns, and check the compiler.
    """,
    bad="""
        import torch

        @torch.library.custom_op("example::double", mutates_args=())
        def double(x: torch.Tensor) -> torch.Tensor:
            return torch.from_numpy(x.detach().numpy() * 2)

        double.register_fake(lambda x: torch.empty_like(x))
        double.register_autograd(lambda ctx, grad: torch.from_numpy(grad.numpy() * 2))

        def fn(x):
            return double(x)

        def example_inputs():
            return (torch.randn(4, requires_grad=True),)
    """,
    good="""
        import torch

        @torch.library.custom_op("example::double", mutates_args=())
        def double(x: torch.Tensor) -> torch.Tensor:
            return torch.from_numpy(x.detach().numpy() * 2)

        double.register_fake(lambda x: torch.empty_like(x))
        double.register_autograd(lambda ctx, grad: double(grad))

        def fn(x):
            return double(x)

        def example_inputs():
            return (torch.randn(4, requires_grad=True),)
    """,
)

_WHERE_TO_LOOK = {
    "eager": "Check that each fake returns what its op really does, and that the code behaves the same when traced.",
    "aot_eager": (
        "This stage removes mutation and traces the backward pass on fake tensors. Check each custom op's "
        "`mutates_args`, and that it has a backward which calls only torch operations and other custom ops."
    ),
    "inductor": (
        "This stage generates and builds code. Check that each fake gives its op's real sizes and strides, "
        "and that the C++ compiler (or Triton, on a GPU) works."
    ),
}
_WITHOUT_OPS = (
    "The target calls no custom op, so torch cannot trace one of its own operations on fake tensors. A usual cause is "
    "a size or an index that comes from a tensor's values. `-v` shows torch's traceback."
)


def findings(events: Sequence[Event]) -> list[Finding]:
    return [_for_exception(raised, events) for raised in each(events, BackendRaised)]


def _for_exception(raised: BackendRaised, events: Sequence[Event]) -> Finding:
    failure = raised.failure
    doing = "compiling" if raised.compiling else "running"
    what = "the backward pass" if raised.backward else "the graph"
    if refused := next((op for op in each(events, FailsAlone) if op.declares_aliases and raised.compiling), None):
        return _for_alias(refused, raised, events)
    message = f"{doing} {what} under `{raised.backend}` raises {failure.kind}: {gist(failure.message)}"
    remedy = (
        _WITHOUT_OPS if last(events, NoOpCalled) and raised.backend == "aot_eager" else _WHERE_TO_LOOK[raised.backend]
    )
    found = _finding(message, remedy, raised.backend, failure.stack, events, failure.traceback)
    if raised.occasion in OCCASIONS:
        return dataclasses.replace(found, notes=(OCCASIONS[raised.occasion],))
    return found


def _for_alias(refused: FailsAlone, raised: BackendRaised, events: Sequence[Event]) -> Finding:
    if refused.written:
        written = joined([f"`{name}`" for name in refused.written])
        problem = "returns an argument that it writes"
        remedy = f"Drop that return from the schema, the kernel and the fake. Let the caller go on with {written}."
    else:
        problem = "returns a view of an argument"
        remedy = "Return a clone, and remove the alias marks from the schema. Or take the view outside the op."
    message = f"the schema of `{refused.op}` {problem}, which `{raised.backend}` cannot compile"
    found = _finding(message, remedy, raised.backend, refused.stack, events, raised.failure.traceback)
    return dataclasses.replace(found, notes=(f"A graph with only this call fails too: {gist(raised.failure.message)}",))


def for_crash(backend: str, how: str, stack: Sequence[Frame], events: Sequence[Event]) -> Finding:
    remedy = (
        "Look for a kernel that is reached with fake tensors, from a fake or a backward, and for one that "
        "relies on strides, sizes or dtypes which its fake does not promise."
    )
    return _finding(
        f"the process {how} under `{backend}`, though the target runs uncompiled",
        remedy,
        backend,
        stack,
        events,
    )


def _finding(
    message: str,
    remedy: str,
    backend: str,
    stack: Sequence[Frame],
    events: Sequence[Event],
    error: str | None = None,
) -> Finding:
    loaded, passed = last(events, TargetLoaded), last(events, BackendRan)
    return Finding(
        RULE.id,
        RULE.severity,
        message,
        remedy,
        location_in(stack, loaded.definition if loaded else None),
        call_path=call_path(stack),
        notes=(f"`{passed.backend}` runs it, so the fault lies in what `{backend}` adds.",) if passed else (),
        backend=backend,
        torch_error=error,
    )


def for_environment(proof: str, error: str, python: str) -> Finding:
    message = "even a one-line function fails here, for a cause that no rule knows"
    remedy = "Fix the environment rather than your code. `-v` shows the whole error."
    if "CppCompileError" in error and {" ", "'"}.intersection(python):
        remedy = "Try an environment whose path has no space or quote: some releases give it to the compiler unquoted."
    return Finding(RULE.id, RULE.severity, message, remedy, torch_error=error, evidence=(proof,))
