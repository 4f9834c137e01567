import dataclasses
import statistics
from collections.abc import Iterator, Sequence

from ...model.audit import OpCall
from ...model.events import Event, TargetLoaded, each, last
from ...model.phrases import counted, duration, joined
from ...model.report import Cost, Finding, Severity
from ...model.timings import CUDA_GRAPHS, CaptureFailed, GraphSkipped, GraphsReplayed, OpUsed, Timed, WarmedUp
from ..paths import call_path, location_in, placed
from ..rule import Family, Rule
from .budget import Budget

_SCALE = """
        import torch
        import compilecheck

        @compilecheck.custom_op("example::scale", mutates_args={written})
        def scale(x: torch.Tensor){returns}:
            {body}

        def fn(x):
            {call}

        def example_inputs():
            return (torch.randn(64, 64, device="cuda"),)
    """

RULE = Rule(
    id="cudagraphs-skipped",
    family=Family.COST,
    summary="With CUDA graphs on, the target is not replayed as one graph.",
    why="""
        A replay launches a whole graph at the cost of one call, and skips every op's dispatch. torch drops that
        silently for a graph that writes to its inputs or has a tensor on the CPU, and cuts the graph in two at each
        graph break and at each op that is tagged `cudagraph_unsafe`. An op that waits for the GPU cannot be captured.

        The replays in one call are counted; one is expected, and one more for a backward pass. The amount is the time
        by which the call exceeds the GPU's own work, which is the most that one whole graph could save.
    """,
    remedy="""
        Keep tensors on the GPU, and write only to parameters, buffers and tensors marked with
        `torch._dynamo.mark_static_address`. Move whatever reads a value on the host out of the op.
    """,
    bad=_SCALE.format(
        written='("x",)', returns=" -> None", body="x.mul_(2)", call="scale(x)\n            return x @ x"
    ),
    good=_SCALE.format(
        written="()",
        returns=" -> torch.Tensor",
        body="return x * 2\n\n        scale.register_fake(lambda x: torch.empty_like(x))",
        call="y = scale(x)\n            return y @ y",
    ),
    severity=Severity.WARNING,
)

_FOR_WRITTEN_INPUTS = (
    "Write only to parameters and buffers, or mark a tensor that stays in place, such as a cache, with "
    "`torch._dynamo.mark_static_address`. Otherwise return a new tensor."
)
_FOR_THE_HOST = "Keep every tensor on the GPU, and move whatever reads a value on the host out of the compiled code."
_FOR_UNSAFE_OPS = (
    "Make the op safe to capture and remove its `cudagraph_unsafe` tag, or call it outside the compiled code."
)
_FOR_CAPTURE = (
    "During capture an op may not wait for the GPU, copy to the host or use another stream. Remove that, or tag the op "
    "`torch.Tag.cudagraph_unsafe`, so that the graph is cut around it."
)


def findings(events: Sequence[Event], budget: Budget) -> Iterator[Finding]:
    timed, replayed = last(events, Timed), last(events, GraphsReplayed)
    assert timed
    seconds = statistics.median(timed.rounds[CUDA_GRAPHS]) if CUDA_GRAPHS in timed.rounds else budget.seconds
    lost, calls = max(seconds - (budget.gpu_seconds or seconds), 0), [used.call for used in each(events, OpUsed)]
    evidence = (
        (f"A call takes {duration(seconds)}, of which the GPU works for {duration(budget.gpu_seconds)}.",)
        if budget.gpu_seconds
        else (f"A call takes {duration(seconds)}; the GPU's own share of that could not be measured.",)
    )
    loaded = last(events, TargetLoaded)

    def finding(message: str, remedy: str, call: OpCall | None = None) -> Finding:
        cost = Cost(lost, call.op.name if call else None)
        place = location_in((), loaded.definition if loaded else None)
        plain = Finding(RULE.id, RULE.severity, message, remedy, place, evidence=evidence, cost=cost)
        return placed(plain, call) if call else plain

    if failed := last(events, CaptureFailed):
        call = _running_in(failed, calls)
        what = f"`{call.op.name}`" if call else "the target"
        found = finding(f"{what} cannot be captured in a CUDA graph: {failed.error}", _FOR_CAPTURE, call)
        yield dataclasses.replace(
            found,
            location=location_in(failed.stack) or found.location,
            call_path=found.call_path or call_path(failed.stack),
        )
    if not replayed:
        return
    state = f"runs as {counted(replayed.replays, 'CUDA graph')}" if replayed.replays else "runs with no CUDA graph"
    causes = list(_causes(replayed, calls))
    for cause, remedy, call in causes:
        yield finding(f"{cause}, so a call {state}", remedy, call)
    if any(event.breaks for event in each(events, WarmedUp)):
        yield finding(f"the target has graph breaks, so a call {state}", "`compilecheck trace` names each cause.")
    elif not causes and not replayed.replays:
        yield finding(f"a call {state}, and torch gives no reason", "`TORCH_LOGS=cudagraphs` shows what it decides.")


def _causes(replayed: GraphsReplayed, calls: Sequence[OpCall]) -> Iterator[tuple[str, str, OpCall | None]]:
    by_name = {call.op.name: call for call in calls}
    for skip in replayed.skips:
        if not skip.writes_input:
            named = next((by_name[op] for op in skip.ops if op in by_name), None)
            yield f"torch skips a graph for {skip.reason}", _FOR_UNSAFE_OPS if named else _FOR_THE_HOST, named
        elif writer := _writer(skip, calls):
            yield f"`{writer.op.name}` writes to an input of the graph", _FOR_WRITTEN_INPUTS, writer
        else:
            yield "the graph writes to one of its inputs", _FOR_WRITTEN_INPUTS, None
    for partition in replayed.partitions:
        if partition.op:
            remedy = _FOR_UNSAFE_OPS if partition.is_tagged_unsafe else _FOR_THE_HOST
            why = f" ({partition.reason})" if partition.reason else ""
            yield f"`{partition.op}` is left out of the capture{why}", remedy, by_name.get(partition.op)
    if others := [partition.reason or "some operations" for partition in replayed.partitions if not partition.op]:
        yield f"inductor leaves {joined(others)} out of the capture", _FOR_THE_HOST, None


def _writer(skip: GraphSkipped, calls: Sequence[OpCall]) -> OpCall | None:
    """Return the op call that writes to a graph input. torch quotes the stack of that line, if it knows one."""
    writers = [call for call in calls if call.op.mutates]
    quoted = [call for call in writers if (place := location_in(call.stack)) and place.line in skip.lines]
    return next(iter(quoted or (writers if len(writers) == 1 and not skip.lines else ())), None)


def _running_in(failed: CaptureFailed, calls: Sequence[OpCall]) -> OpCall | None:
    running = {(frame.file, frame.definition_line) for frame in failed.stack}
    defined = ((call, call.op.definition) for call in calls)
    return next((call for call, frame in defined if frame and (frame.file, frame.line) in running), None)
