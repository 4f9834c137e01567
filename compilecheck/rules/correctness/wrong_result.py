from collections.abc import Sequence

from ...model.audit import (
    Aliased,
    CachedByAddress,
    ComputesNothing,
    Diverged,
    Divergence,
    FakeDiffered,
    KernelKind,
    Merged,
    Mutated,
    NoOpCalled,
    OpCall,
    Origin,
    PrecisionMattered,
    ReadOutside,
    Redrawn,
    ReplayDiffered,
    StreamIgnored,
    Unwritten,
    WriteMisplaced,
)
from ...model.events import Differed, Event, Occasion, TargetLoaded, each, last
from ...model.kernels import Varied
from ...model.phrases import joined
from ...model.report import Finding, Severity
from ...model.timings import CUDA_GRAPHS
from ..paths import OCCASIONS, call_path, location_in
from ..rule import Family, Rule
from .verdict import Verdict, expression_for, on_op, one_for_each_op

RULE = Rule(
    id="wrong-result",
    family=Family.CORRECTNESS,
    summary="The compiled function's outputs, gradients or writes differ from the uncompiled function's.",
    why="""
        The compiler believes what an op declares. It drops a call whose writes are not declared, reuses memory
        that it thinks is free, and keeps any Python value that it read while tracing. None of that raises.

        The compiled function is also called in sequence and on new values, and the difference is traced to the first
        custom op that shows it. Each element is allowed the rounding that it really has. Where the uncompiled function
        disagrees with itself, the calls of its ops are counted instead, since the compiler may merge two equal ones.
    """,
    remedy="""
        Pass whatever changes as an argument, list every argument that an op writes in `mutates_args`, and keep
        `is_compiling()` branches equivalent.
    """,
    bad="""
        import torch

        @torch.compiler.assume_constant_result
        def outliers(x):
            return int((x.abs() > 1).sum())

        def fn(x):
            return x * outliers(x)
    """,
    good="""
        def fn(x):
            return x * (x.abs() > 1).sum()
    """,
)

_WHERE_TO_LOOK = {
    "eager": "The captured graph itself differs. Look for an `is_compiling()` branch, or a value fixed while tracing.",
    "aot_eager": "Look for a custom op with a wrong fake, or that writes or returns an argument without declaring it.",
    "inductor": "Look for a custom op that ignores strides, reuses its output, or writes more than it declares.",
    CUDA_GRAPHS: "Look for a kernel that is not launched on the current stream, or an op that computes on the host.",
}
_REPORT = "If there is none, the fault is likely in torch, and `--repro` writes a script for a report."
_WITHOUT_OPS = {
    "aot_eager": (
        "The target calls no custom op. Look for a write in place to a buffer or an input whose earlier values the "
        f"backward needs, even as a clone, and assign a new tensor instead. {_REPORT}"
    ),
    "inductor": (
        "The target calls no custom op. Look for a Triton kernel that ignores strides, or code that reads memory "
        f"from `torch.empty` or through `as_strided`. {_REPORT}"
    ),
}
_STALE = "Something that was computed or drawn on the first call is fixed in the graph. Pass it on as a tensor instead."
_WITH_BREAKS = (
    "Remove the graph breaks, or `adapt` the code, and check again. A break can lose a write or free a tensor early. "
    "If the difference stays, the fault is in the code that Dynamo captures."
)
_FOR_DIVERGENCE = {
    Divergence.DROPPED: (
        "Keep that state in a tensor which the op declares that it writes, and pass it to the ops that read it."
    ),
    Divergence.SHARES_MEMORY: (
        "The compiler has removed a copy, so that `{what}` share memory. In `{op}`, clone the one that it reads."
    ),
    Divergence.AUTOCAST: (
        'Call `torch.library.register_autocast("{op}", device_type, dtype)`. It casts the arguments, and turns '
        "autocast off inside the op when it is uncompiled too."
    ),
}
_FOR_PRECISION = (
    "Inductor keeps float32 between fused operations, where uncompiled code rounds to half precision. Compute that "
    "part in float32, or set `torch._inductor.config.emulate_precision_casts = True`."
)
_FOR_CACHE = (
    "`{op}` keeps a cache by the address of `{what}`, and compiled code puts other values at the same address. "
    "Remove the cache, or compute the cached value outside the op and pass it in."
)
_SAME_TENSOR = "It is harmless only if every call of the target passes the same tensor, with the same values."
_BOOKKEEPING = "No result was seen to depend on it. It is harmless if it is a cache or a count that may fall behind."
_CACHE_SCRIPT = """
def result_at(place, values):
    args = {{name: list(value) if isinstance(value, list) else value for name, value in same.items()}}
    for name in {mutates!r}:
        args[name] = arguments()[name]
    {argument} = buffer.tensor_at(place, values)
    return [tensor.clone() for tensor in tensors_in([op(**args), [args[name] for name in {mutates!r}]])]

same = args = arguments()
buffer = Buffer(original := {argument})
for place, changed in enumerate(other_values(original)):
    try:
        expected = result_at(2 * place, changed)
    except Exception as error:
        print("It refuses these values, which is fine:", error)
        continue
    result_at(2 * place + 1, original)
    assert_same(result_at(2 * place + 1, changed), expected)
"""
_SCRIPT = """
import copy

import torch._inductor.config

torch._inductor.config.fallback_random = True
twin = copy.deepcopy(target) if isinstance(target, torch.nn.Module) else target
compiled = torch.compile(twin, backend={backend!r}, fullgraph={fullgraph})
calls = list(enumerate({calls}))
actual, expected = ([outcome(call, function, make(), seed) for seed, make in calls] for function in (compiled, target))
assert_same(actual, expected)
"""
_REPLAY_SCRIPT = """
args, later, graph = arguments(), arguments(), torch.cuda.CUDAGraph()
with torch.no_grad():
    op(**arguments())
    with torch.cuda.graph(graph):
        result = op(**args)
    for captured, tensor in zip(tensors_in(args), tensors_in(later)):
        captured.copy_(tensor.mul_(0.75) if tensor.is_floating_point() else tensor)
    graph.replay()
    assert_same(tensors_in([result, args]), tensors_in([op(**later), later]))
"""


def verdicts(events: Sequence[Event]) -> list[Verdict]:
    explained = {event.call.op.name for event in each(events, StreamIgnored)}
    replays = (event for event in each(events, ReplayDiffered) if event.call.op.name not in explained)
    differences = [] if is_garbage(events) else each(events, Differed)
    differences = [found for found in differences if not found.may_be_deliberate] or differences
    redrawn = each(events, Redrawn)
    differences = [found for found in differences if all(found.backend != other.backend for other in redrawn)]
    stale = [
        cache for cache in each(events, CachedByAddress) if cache.origin is not Origin.KEPT and cache.outlives_tensor
    ]
    if stale and all(found.may_be_deliberate for found in differences):
        differences = []  # whether an address comes up again while results are compared is chance
    return [
        *one_for_each_op(map(_for_cache, () if differences else stale)),
        *([_for_target(differences, events)] if differences else []),
        *([_for_redrawn(redrawn)] if redrawn else []),
        *(_for_slices(event, events) for event in each(events, WriteMisplaced) if event.needs_slices),
        *map(_for_merged, each(events, Merged)),
        *one_for_each_op(map(_for_replay, replays)),
    ]


def is_garbage(events: Sequence[Event]) -> bool:
    """Return whether the example's result holds uninitialized memory, on which two runs agree only by luck."""
    unwritten = (event for event in each(events, Unwritten) if event.call.variation.kind is Varied.NOTHING)
    is_astray = any(event.call.variation.kind is Varied.NOTHING for event in each(events, ReadOutside))
    return is_astray or any(event.reaches_result for event in unwritten) or bool(each(events, ComputesNothing))


def _for_target(differences: list[Differed], events: Sequence[Event]) -> Verdict:
    first, loaded, diverged = differences[0], last(events, TargetLoaded), last(events, Diverged)
    later = " and ".join(f"`{difference.backend}`" for difference in differences[1:])
    evidence, remedy = [], _WHERE_TO_LOOK[first.backend]
    if last(events, NoOpCalled):
        remedy = _WITHOUT_OPS.get(first.backend, remedy)
    if first.occasion is not Occasion.EXAMPLE:
        evidence = [OCCASIONS[first.occasion]]
        remedy = _STALE if first.occasion is Occasion.OTHER_VALUES else remedy
    if has_breaks := first.occasion is Occasion.WITH_BREAKS:
        remedy = _WITH_BREAKS
    if diverged:
        evidence.append(_describe_divergence(diverged))
        remedy = _FOR_DIVERGENCE.get(diverged.divergence, remedy).format(op=diverged.op, what=diverged.what)
    stack = diverged.stack if diverged and diverged.divergence is not Divergence.AFTERWARDS else ()
    if last(events, PrecisionMattered):
        evidence, remedy = ["It is the same when inductor rounds after each operation."], _FOR_PRECISION
    if cache := _cache_behind(diverged, events):
        op, stack = cache.call.op.name, cache.call.stack
        evidence = [f"The result of `{op}` depends on the address of {cache.argument}."]
        remedy = _FOR_CACHE.format(op=op, what=cache.argument.path)
    if misplaced := last(events, WriteMisplaced):
        remedy, stack = _offsets_remedy(misplaced), misplaced.stack
    if misdeclared := _misdeclared(events):
        remedy = f"Fix `{misdeclared.op.name}` first. The compiler has acted on what that op declares."
        stack = stack or misdeclared.stack
    finding = Finding(
        RULE.id,
        Severity.WARNING if first.may_be_deliberate else RULE.severity,
        f"{first.what} is not the same under `{first.backend}` as uncompiled: {first.detail}",
        remedy,
        location_in(stack, loaded.definition if loaded else None),
        call_path=call_path(stack),
        notes=(*[f"It differs under {later} too."] * bool(later), *[_BOOKKEEPING] * first.may_be_deliberate),
        backend=first.backend,
        evidence=tuple(evidence),
    )
    calls = "(arguments, later_arguments)" if len(first.calls) > 1 else "(arguments, arguments)"
    script = _SCRIPT.format(backend=first.backend, calls=calls, fullgraph=not has_breaks)
    # The script compares only results, and compiles only for the sizes that it is given.
    can_be_shown = not first.may_be_deliberate and first.occasion is not Occasion.AT_OFFSETS
    return Verdict(finding, script if can_be_shown else "", first.calls)


def _cache_behind(diverged: Diverged | None, events: Sequence[Event]) -> CachedByAddress | None:
    """Return the cache that explains a difference. Its stale entries need not come up again in the logged runs."""
    caches = each(events, CachedByAddress)
    if diverged and diverged.divergence is Divergence.PRODUCES:
        return next((cache for cache in caches if cache.call.op.name == diverged.op), None)
    has_cause = diverged is not None and diverged.divergence in _FOR_DIVERGENCE
    return next((cache for cache in caches if cache.origin is Origin.COMPUTED and not has_cause), None)


def _for_cache(cache: CachedByAddress) -> Verdict:
    return on_op(
        RULE,
        cache.call,
        problem=f"gives a stale result when {cache.argument} gets the address of a tensor that was freed",
        observed=f"Its result depends on the address of {cache.argument}, which is {cache.origin.value}.",
        remedy=_FOR_CACHE.format(op=cache.call.op.name, what=cache.argument.path),
        script=_CACHE_SCRIPT.format(argument=expression_for(cache.argument), mutates=cache.call.op.mutates),
        caveat=_SAME_TENSOR if cache.origin is Origin.INPUT else None,
    )


def _for_redrawn(redrawn: Sequence[Redrawn]) -> Verdict:
    first, backends = redrawn[0], joined([f"`{event.backend}`" for event in redrawn])
    finding = Finding(
        RULE.id,
        RULE.severity,
        f"`{first.op}` draws other random numbers when a checkpoint is computed again, so the gradients are wrong "
        f"under {backends}",
        "Register the op with `tags=(torch.Tag.nondeterministic_seeded,)`. Or draw a seed outside the checkpoint, and "
        "pass it in as a tensor.",
        location_in(first.stack),
        call_path=call_path(first.stack),
        backend=first.backend,
        evidence=("Its call in the backward repeats the forward's result uncompiled, and does not when compiled.",),
    )
    return Verdict(finding, "", ())


def _offsets_remedy(misplaced: WriteMisplaced) -> str:
    ops = joined([f"`{op}`" for op in misplaced.ops])
    return (
        f"torch passes a mutating op the wrong part of a tensor that starts inside its storage. Define {ops} with "
        "`compilecheck.custom_op`, which avoids that, or return a new tensor instead of writing to an argument."
    )


def _for_slices(misplaced: WriteMisplaced, events: Sequence[Event]) -> Verdict:
    loaded = last(events, TargetLoaded)
    finding = Finding(
        RULE.id,
        Severity.WARNING,
        "the result is wrong under `inductor` if the inputs are slices of larger tensors",
        _offsets_remedy(misplaced),
        location_in(misplaced.stack, loaded.definition if loaded else None),
        call_path=call_path(misplaced.stack),
        notes=("It is harmless if each input starts at the beginning of its storage.",),
        backend="inductor",
        op=misplaced.ops[0],
    )
    return Verdict(finding, "", ())


def _for_merged(merged: Merged) -> Verdict:
    finding = Finding(
        RULE.id,
        RULE.severity,
        f"`{merged.op}` gives another result at each call, and `{merged.backend}` merges two of its calls",
        "The compiler takes an op for a function of its arguments. Pass it a seed from `torch.randint`, or its random "
        "numbers, as a tensor.",
        location_in(merged.stack),
        call_path=call_path(merged.stack),
        backend=merged.backend,
        evidence=(f"The number of its calls is {merged.uncompiled} uncompiled, and {merged.compiled} compiled.",),
    )
    return Verdict(finding, "", ())


def _misdeclared(events: Sequence[Event]) -> OpCall | None:
    calls = (event.call for event in events if isinstance(event, Mutated | Aliased | FakeDiffered))
    of_ops = (call for call in calls if call.op.kind is KernelKind.OP)
    return next((call for call in of_ops if call.variation.kind is Varied.NOTHING), None)


def _describe_divergence(diverged: Diverged) -> str:
    op = f"`{diverged.op}`"
    if diverged.divergence is Divergence.DROPPED:
        return (
            f"The first op to differ is {op}: compiled code never calls it, since it declares no effect that is used."
        )
    if diverged.divergence is Divergence.PRODUCES:
        return f"The first op to differ is {op}: for the same arguments, {diverged.what} is not the same."
    if diverged.divergence is Divergence.AUTOCAST:
        return f"The first op to differ is {op}: {diverged.what} depends on autocast, and compiled code turns that off."
    if diverged.divergence is Divergence.SHARES_MEMORY:
        return f"The first op to differ is {op}: only in the compiled run are `{diverged.what}` in one storage."
    if diverged.divergence is Divergence.RECEIVES:
        since = f" Up to `{diverged.after}` the runs agree." if diverged.after else ""
        return f"The first op to differ is {op}: it is given another {diverged.what}.{since}"
    return f"Each custom op, up to {op}, gets and gives the same in both runs; they part after it."


def _for_replay(seen: ReplayDiffered) -> Verdict:
    return on_op(
        RULE,
        seen.call,
        problem="gives another result when a CUDA graph replays it",
        observed=f"It was captured, and replayed on other values: in {seen.output}, {seen.detail}.",
        remedy="A replay runs none of the op's host code. Compute on the GPU, or tag the op `cudagraph_unsafe`.",
        script=_REPLAY_SCRIPT,
    )
