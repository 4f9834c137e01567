"""Wraps a kernel launch in a custom op."""

import dataclasses
import re
from collections.abc import Iterator, Mapping, Sequence

import libcst as cst

from ...model.fixing import CAPTURE
from ...model.kernels import Returned
from ...model.phrases import counted
from ...model.report import Edit, NotChecked
from ..codegen.patch import Patch, decorated
from ..codegen.source import each_in, parameters_of, walk
from ..codegen.spelling import listed
from ..codegen.uses import is_raw_memory, looks_at_dtypes
from ..context import AttemptDepth, Cause, FixContext, Step
from ..infer.fakes import Fake
from ..infer.op_spec import OpSpec, infer_op_spec
from ..infer.sizes import parameter_of
from ..reasons import Declined, Reason
from . import regions
from .launches import Launch, launches_at
from .op_code import OpWriter
from .writers import changeable_state, writer_of


def propose(cause: Cause, context: FixContext) -> Iterator[Step]:
    """Yield steps from the innermost function outwards.

    Launchers that other kernels share come later. Launches whose op would hide torch's operations come last.
    """
    generic, hiding, beneath = [], [], 0
    for place in reversed(cause.places):
        found = launches_at(place, context, is_target=place is cause.places[0])
        launches = [dataclasses.replace(launch, hidden=launch.hidden + beneath) for launch in found]
        beneath += len(body.operations) if (body := regions.whole_body(place, context)) else 0
        hiding += [launch for launch in launches if launch.hidden]
        visible = [launch for launch in launches if not launch.hidden]
        if (place.is_generic or context.plain) and all(launch.objects for launch in visible):
            generic += visible
        else:
            yield from _steps(visible, cause, context)
    yield from _steps(generic, cause, context)
    if cause.finding.rule not in ("other-break", "data-pointer"):
        yield from _steps(sorted(hiding, key=lambda launch: launch.hidden), cause, context)


def _steps(launches: Sequence[Launch], cause: Cause, context: FixContext) -> Iterator[Step]:
    """Yield a step for each launch: first those that return nothing, then a number, and then tensors."""
    distinct = {launch.draft.content(launch.path): launch for launch in launches}.values()
    for launch in sorted(distinct, key=lambda launch: (launch.returns_tensors, bool(launch.number_dtype))):
        with context.attempt(AttemptDepth.STUDIED):
            try:
                spec = _spec_of(launch, context)
            except Declined as declined:
                if declined.reason is Reason.HAS_GRADIENTS and not _records_gradients(cause, context):
                    continue  # the gradients bypass this launch, so that reason would mislead
                raise
            yield _step(launch, spec, cause, context)


def _records_gradients(cause: Cause, context: FixContext) -> bool:
    """Return whether autograd is at work in the innermost function that has tensors. It is not under `no_grad`."""
    for place in reversed(cause.places):
        values = filter(None, map(context.facts.of, walk(place.function or place.statement)))
        if tensors := [seen for seen in values if seen.has_tensors]:
            return any(seen.needs_gradient for seen in tensors)
    return True


def _spec_of(launch: Launch, context: FixContext) -> OpSpec:
    patch = Patch(launch.source)
    patch.replace(launch.function, decorated(launch.function, CAPTURE))
    sampled = context.runner.sample(launch.draft.patched(patch), launch.name, is_op=False)
    hidden_state = sampled.hidden_state
    if hidden_state.passes_gradients or (launch.detached and hidden_state.could_pass_gradients):
        raise Declined(Reason.HAS_GRADIENTS)
    if hidden_state.writes:
        raise Declined(Reason.HIDDEN_WRITE, tensor=hidden_state.writes[0])
    for hidden in hidden_state.reads:
        name = re.findall(r"\w+", parameter_of(hidden))[-1]
        if writer := writer_of(name, context.sources_mentioning(name)):
            raise Declined(Reason.HIDDEN_READ, tensor=hidden, writer=writer)
    parameters = parameters_of(launch.function)
    spec = infer_op_spec(
        sampled.samples,
        tensors=[
            parameter.name.value
            for parameter in parameters
            if parameter.annotation and "Tensor" in launch.source.code(parameter.annotation.annotation)
        ],
        objects=launch.objects,
        is_told_strides=launch.is_told_strides,
        can_return_input=not context.plain,
        known_fake=_fake_of_number(launch),
    )
    if launch.objects and spec.fake and spec.fake.has_constants:
        raise Declined(Reason.SIZE_FROM_OBJECT)
    if spec.draws_random_numbers and spec.fake_is_inferred:
        raise Declined(Reason.RANDOM)
    if spec.saw_no_write and launch.hidden:
        raise Declined(Reason.WRITES_NOTHING)
    return dataclasses.replace(
        spec, is_differentiable=hidden_state.could_pass_gradients, hidden_inputs=hidden_state.reads
    )


def _fake_of_number(launch: Launch) -> Fake | None:
    result = f'torch.empty((), dtype={launch.number_dtype}, device="cpu")'
    return Fake((result,), Returned.TENSOR) if launch.number_dtype else None


def _required_dtypes(launch: Launch, spec: OpSpec, cause: Cause) -> dict[str, str]:
    """Return the dtype of each tensor that the kernel gets only as an address, if nothing chooses by dtype."""
    callers = [(place.source, place.function or place.statement) for place in cause.places]
    if launch.objects or any(looks_at_dtypes(source, code) for source, code in callers):
        return {}
    return {name: dtype for name, dtype in spec.dtypes.items() if is_raw_memory(launch.source, launch.function, name)}


def _step(launch: Launch, spec: OpSpec, cause: Cause, context: FixContext) -> Step:
    op = f"{context.namespace(launch.source)}::{launch.name.strip('_') or 'launch'}"
    while any(f"{op}{quote}" in launch.source.module.code for quote in "'\""):
        op += "_op"
    dtypes = _required_dtypes(launch, spec, cause)
    patch = OpWriter(launch, op, spec, dtypes, plain=context.plain).patch()
    notes = tuple(_notes(launch, spec))
    changes = " ".join((*_changes(spec, dtypes), *_changes_for_callers(launch, spec, cause)))
    edit = Edit(f"{launch.description} the op `{op}`.", (cause.finding.rule,), notes, changes or None)
    return Step(launch.draft.patched(patch), edit, op, tuple(_gaps(op, launch, spec, cause)))


def _gaps(op: str, launch: Launch, spec: OpSpec, cause: Cause) -> Iterator[NotChecked]:
    if spec.saw_no_write:
        yield NotChecked(f"what `{op}` computes", "no write of its kernel was seen here")
    if assumed := spec.assumed_read_only:
        yield NotChecked(
            f"that `{op}` never writes {listed(assumed)}", "it is assumed, since no call that was tried did"
        )
    state = changeable_state(cause.places[-1:])
    is_passed = state in [parameter.name.value for parameter in parameters_of(launch.function)]
    for name in (*spec.hidden_inputs, *([state] if state and not is_passed else [])):
        reason = f"`{op}` reads it without being given it, and so would miss a change in the same compiled call"
        yield NotChecked(f"code that changes `{name}`", reason)
    if launch.objects and not spec.written:
        reason = "the compiler drops a call whose result is unused, and may merge two"
        yield NotChecked(f"that `{op}` leaves {listed(launch.objects)} as it was", reason)


def _notes(launch: Launch, spec: OpSpec) -> Iterator[str]:
    if spec.saw_no_write:
        yield "No write was seen, which can happen when the GPU is emulated, so every tensor is declared as written."
    elif seen := [name for name in spec.written if name not in spec.unconfirmed]:
        yield f"It was seen to write {listed(seen)}."
    if spec.idle:
        yield f"No call read or wrote {listed(spec.idle)}. A rare one might, so it is declared as written."
    if others := [name for name in spec.unconfirmed if name not in spec.idle]:
        yield f"It could write {listed(others)} in a call that was not tried, so that is declared too."
    if spec.fake and spec.fake_is_inferred:
        yield f"{spec.fake.evidence} The op checks each result against it."
    if spec.contiguous:
        yield f"The kernel reads no strides, so the op makes {listed(spec.contiguous)} contiguous where needed."
    if launch.detached:
        yield f"The kernel never passed a gradient to {listed(launch.detached)}, and `detach` now says so."
    if launch.hidden:
        yield f"The compiler no longer sees {counted(launch.hidden, 'torch operation')} in it."
    if spec.is_differentiable:
        yield "The op has no backward, so a call that needs gradients goes around it, and breaks the graph as before."


def _changes(spec: OpSpec, dtypes: Mapping[str, str]) -> Iterator[str]:
    if dtypes:
        yield f"The kernel reads {listed(list(dtypes))} as raw memory, so another dtype than the example's now raises."
    if spec.guards:
        yield f"The kernel already gave garbage without {listed(spec.guards)}; such a call now raises."
    if spec.fake and spec.fake.limit:
        yield spec.fake.limit
    if spec.shared:
        yield "An op's output may not share memory with another tensor, so compiled code gets a copy of that result."


def _changes_for_callers(launch: Launch, spec: OpSpec, cause: Cause) -> Iterator[str]:
    functions = [place.function for place in cause.places if place.function]
    has_backward = any(param.name.value == "ctx" for function in functions for param in parameters_of(function))
    if spec.fake_is_inferred and not (has_backward or launch.detached or spec.is_differentiable):
        yield (
            "The kernel has no backward, and drops gradients silently when uncompiled. A compiled backward through it "
            "raises, unless its inputs are detached."
        )
    for place in cause.places:
        ancestors = place.source.ancestors(place.statement)
        around = (node for node in ancestors if isinstance(node, cst.Try) and node.handlers)
        if any(around) and not each_in(launch.function, cst.ExceptHandler):
            yield f"Compiled, an error that it raises no longer reaches the `except` in `{place.location.function}`."
