"""A launch becomes a custom op."""

import dataclasses
import re
from collections.abc import Iterator, Mapping, Sequence

import libcst as cst

from ...model.kernels import Returned
from ...model.report import Edit, NotChecked
from ...model.studies import CAPTURE
from ..declined import Declined, Reason
from ..inference.contract import Contract, infer_contract
from ..inference.fakes import Fake
from ..scene import Cause, Scene, Step, Weight
from ..syntax.patch import Patch, decorated
from ..syntax.source import each_in, parameters_of
from ..syntax.spelling import listed
from ..syntax.uses import is_raw_memory, looks_at_dtypes
from . import regions
from .launches import Launch, launches_at
from .op_code import OpWriter
from .writers import changeable_state, writer_of


def propose(cause: Cause, scene: Scene) -> Iterator[Step]:
    """From the innermost function outwards. What may serve other kernels too, or hides operations, comes last."""
    generic, hiding, beneath = [], [], 0
    for place in reversed(cause.places):
        found = launches_at(place, scene, is_target=place is cause.places[0])
        launches = [dataclasses.replace(one, hidden=one.hidden + beneath) for one in found]
        beneath += len(body.operations) if (body := regions.whole_body(place, scene)) else 0
        hiding += [one for one in launches if one.hidden]
        visible = [one for one in launches if not one.hidden]
        if (place.is_generic or scene.plain) and all(one.objects for one in visible):
            generic += visible
        else:
            yield from _steps(visible, cause, scene)
    yield from _steps(generic, cause, scene)
    if cause.finding.rule not in ("other-break", "data-pointer"):
        yield from _steps(sorted(hiding, key=lambda one: one.hidden), cause, scene)


def _steps(launches: Sequence[Launch], cause: Cause, scene: Scene) -> Iterator[Step]:
    """An op that returns nothing needs no fake, and one that returns a number has a known fake, so those come first."""
    distinct = {launch.draft.content(launch.path): launch for launch in launches}.values()
    for launch in sorted(distinct, key=lambda launch: (launch.returns_tensors, bool(launch.number_dtype))):
        with scene.attempt(Weight.STUDIED):
            yield _step(launch, _contract_of(launch, scene), cause, scene)


def _contract_of(launch: Launch, scene: Scene) -> Contract:
    patch = Patch(launch.source)
    patch.replace(launch.function, decorated(launch.function, CAPTURE))
    studied = scene.lab.experiment(launch.draft.patched(patch), launch.name)
    entangled = studied.entangled
    if entangled.passes_gradients or (launch.detached and entangled.could_pass_gradients):
        raise Declined(Reason.HAS_GRADIENTS)
    if entangled.writes:
        raise Declined(Reason.HIDDEN_WRITE, tensor=entangled.writes[0])
    for hidden in entangled.reads:
        name = re.findall(r"\w+", hidden.partition("[")[0])[-1]
        if writer := writer_of(name, scene.sources_mentioning(name)):
            raise Declined(Reason.HIDDEN_READ, tensor=hidden, writer=writer)
    parameters = parameters_of(launch.function)
    contract = infer_contract(
        studied.samples,
        tensors=[
            one.name.value
            for one in parameters
            if one.annotation and "Tensor" in launch.source.code(one.annotation.annotation)
        ],
        objects=launch.objects,
        is_told_strides=launch.is_told_strides,
        can_return_input=not scene.plain,
        known_fake=_fake_of_number(launch),
    )
    if launch.objects and contract.fake and contract.fake.has_constants:
        raise Declined(Reason.SIZE_FROM_OBJECT)
    if contract.draws_random_numbers and contract.is_fitted:
        raise Declined(Reason.RANDOM)
    if contract.saw_no_write and launch.hidden:
        raise Declined(Reason.WRITES_NOTHING)
    return dataclasses.replace(
        contract, is_differentiable=entangled.could_pass_gradients, hidden_inputs=entangled.reads
    )


def _fake_of_number(launch: Launch) -> Fake | None:
    result = f'torch.empty((), dtype={launch.number_dtype}, device="cpu")'
    return Fake((result,), Returned.TENSOR) if launch.number_dtype else None


def _required_dtypes(launch: Launch, contract: Contract, cause: Cause) -> dict[str, str]:
    """Return the dtype of each tensor that the kernel gets only as an address, if nothing chooses by dtype."""
    callers = [(place.source, place.function or place.statement) for place in cause.places]
    if launch.objects or any(looks_at_dtypes(source, code) for source, code in callers):
        return {}
    return {
        name: dtype for name, dtype in contract.dtypes.items() if is_raw_memory(launch.source, launch.function, name)
    }


def _step(launch: Launch, contract: Contract, cause: Cause, scene: Scene) -> Step:
    op = f"{scene.namespace(launch.source)}::{launch.name.strip('_') or 'launch'}"
    while any(f"{op}{quote}" in launch.source.module.code for quote in "'\""):
        op += "_op"
    dtypes = _required_dtypes(launch, contract, cause)
    patch = OpWriter(launch, op, contract, dtypes, plain=scene.plain).patch()
    notes = tuple(_notes(launch, contract))
    changes = " ".join((*_changes(contract, dtypes), *_changes_for_callers(launch, contract, cause)))
    edit = Edit(f"{launch.description} the op `{op}`.", (cause.finding.rule,), notes, changes or None)
    return Step(launch.draft.patched(patch), edit, op, tuple(_gaps(op, launch, contract, cause)))


def _gaps(op: str, launch: Launch, contract: Contract, cause: Cause) -> Iterator[NotChecked]:
    if contract.saw_no_write:
        yield NotChecked(f"what `{op}` computes", "no write of its kernel was seen here")
    if assumed := contract.assumed_read_only:
        yield NotChecked(
            f"that `{op}` never writes {listed(assumed)}", "it is assumed, since no call that was tried did"
        )
    state = changeable_state(cause.places[-1:])
    is_passed = state in [one.name.value for one in parameters_of(launch.function)]
    for name in (*contract.hidden_inputs, *([state] if state and not is_passed else [])):
        reason = f"`{op}` reads it without being given it, and so would miss a change in the same compiled call"
        yield NotChecked(f"code that changes `{name}`", reason)
    if launch.objects and not contract.written:
        reason = "the compiler drops a call whose result is unused, and may merge two"
        yield NotChecked(f"that `{op}` leaves {listed(launch.objects)} as it was", reason)


def _notes(launch: Launch, contract: Contract) -> Iterator[str]:
    if contract.saw_no_write:
        yield "No write was seen, as under a stand-in for a GPU, so every tensor is declared as written."
    elif seen := [name for name in contract.written if name not in contract.unconfirmed]:
        yield f"It was seen to write {listed(seen)}."
    if contract.idle:
        yield f"No call read or wrote {listed(contract.idle)}. A rare one might, so it is declared as written."
    if others := [name for name in contract.unconfirmed if name not in contract.idle]:
        yield f"It could write {listed(others)} in a call that was not tried, so that is declared too."
    if contract.fake and contract.is_fitted:
        yield f"{contract.fake.evidence} The op checks each result against it."
    if contract.contiguous:
        yield f"The kernel already ignored the strides of {listed(contract.contiguous)}, and now gets contiguous ones."
    if launch.detached:
        yield f"The kernel never passed a gradient to {listed(launch.detached)}, and `detach` now says so."
    if launch.hidden:
        yield f"The compiler no longer sees {launch.hidden} torch operation{'s' * (launch.hidden > 1)} in it."
    if contract.is_differentiable:
        yield "The op has no backward, so a call that needs gradients goes around it, and breaks the graph as before."


def _changes(contract: Contract, dtypes: Mapping[str, str]) -> Iterator[str]:
    if dtypes:
        yield f"The kernel reads {listed(list(dtypes))} as raw memory, so another dtype than the example's now raises."
    if contract.guards:
        yield f"The kernel already gave garbage without {listed(contract.guards)}; such a call now raises."
    if contract.fake and contract.fake.limit:
        yield contract.fake.limit
    if contract.shared:
        yield "An op cannot return memory that something else has, so compiled code gets a copy of that result."


def _changes_for_callers(launch: Launch, contract: Contract, cause: Cause) -> Iterator[str]:
    functions = [place.function for place in cause.places if place.function]
    has_backward = any(one.name.value == "ctx" for function in functions for one in parameters_of(function))
    if contract.is_fitted and not (has_backward or launch.detached or contract.is_differentiable):
        yield "It drops gradients silently. A compiled backward through it raises, unless its inputs are detached."
    for place in cause.places:
        around = (one for one in place.source.ancestors(place.statement) if isinstance(one, cst.Try) and one.handlers)
        if any(around) and not each_in(launch.function, cst.ExceptHandler):
            yield f"Compiled, an error that it raises no longer reaches the `except` in `{place.location.function}`."
