"""A launch becomes a custom op."""

import dataclasses
import functools
import re
from collections.abc import Iterator
from dataclasses import dataclass

import libcst as cst

from ...model.events import Unchecked, each, last
from ...model.report import Edit, NotChecked
from ...model.studies import CAPTURE, Entangled, Evaluated, Sample, Sort, Study, Topic
from ..declined import Declined
from ..draft import Draft
from ..inference.contract import Contract, infer_contract
from ..scene import Cause, Place, Scene, Step
from ..syntax.extraction import Extraction, Parameter
from ..syntax.facts import SCALARS
from ..syntax.growth import Border, grown, what_is
from ..syntax.patch import Patch, decorated, replaced
from ..syntax.region import Region, is_momentary
from ..syntax.source import each_in, parameters_of
from ..syntax.spelling import called, listed, string
from . import op_code, regions
from .disabling import is_disable

_NUMBERS = {Sort.INT, Sort.FLOAT, Sort.BOOL}


@dataclass(frozen=True)
class _Candidate:
    """A draft in which the code to wrap is an annotated function at the top level."""

    draft: Draft
    path: str
    name: str
    description: str
    hidden: int = 0
    """How many of the user's torch operations it takes along."""
    takes_objects: bool = False
    is_told_strides: bool = False
    detached: tuple[str, ...] = ()


def propose(cause: Cause, scene: Scene) -> Iterator[Step]:
    """From the innermost function outwards. What hides operations, or may serve other kernels too, comes last."""
    generic, hiding, beneath = [], [], 0
    for place in reversed(cause.places):
        found = _candidates(place, scene, is_target=place is cause.places[0])
        candidates = [dataclasses.replace(one, hidden=one.hidden + beneath) for one in found]
        beneath += len(body.operations) if (body := regions.whole_body(place, scene)) else 0
        hiding += [one for one in candidates if one.hidden]
        visible = [one for one in candidates if not one.hidden]
        if place.is_generic and all(one.takes_objects for one in visible):
            generic += visible
        else:
            yield from _steps(visible, cause, scene)
    yield from _steps(generic, cause, scene)
    if cause.finding.rule != "other-break":
        yield from _steps(sorted(hiding, key=lambda one: one.hidden), cause, scene)


def _steps(candidates: list[_Candidate], cause: Cause, scene: Scene) -> Iterator[Step]:
    """A narrower op, whose outputs the caller allocates, is better than a fake that assumes something."""
    doubtful = []
    for candidate in {one.draft.content(one.path): one for one in candidates}.values():
        with scene.attempt():
            contract, entangled = _studied(candidate, scene)
            step = _step(candidate, contract, entangled, cause, scene)
            if contract.fake and (contract.saw_no_write or contract.shared or not contract.fake.is_general):
                doubtful.append(step)
            else:
                yield step
    yield from doubtful


def _candidates(place: Place, scene: Scene, *, is_target: bool) -> Iterator[_Candidate]:
    parameters = parameters_of(place.function) if place.function and not is_target else []
    if any(is_momentary(one.name.value) and scene.facts.sorts(one) == {Sort.INT} for one in parameters):
        return  # the caller looks the stream up, and that belongs in the op
    if parameters and (body := regions.whole_body(place, scene)) and _can_be_op_itself(body):
        yield _in_place(body, scene)
    border = Border(functools.partial(_can_enter, plain=scene.plain), _can_leave, regions.companions(place, scene))
    for seed, anchor in regions.seeds(place, scene, border):
        for takes_allocations in (True, False):
            with scene.attempt():
                yield _extracted(
                    grown(seed, anchor, dataclasses.replace(border, takes_allocations=takes_allocations)), scene
                )


def _type_of(seen: Evaluated | None) -> str | None:
    """Its annotation, if a schema can hold it."""

    def single(sorts: set[Sort]) -> str | None:
        sorts = {Sort.FLOAT} if sorts == {Sort.INT, Sort.FLOAT} else sorts
        return sorts.pop().value if len(sorts) == 1 and sorts <= {*SCALARS, Sort.TENSOR} else None

    if seen is None:
        return None
    sorts, items = set(seen.sorts) - {Sort.NONE}, set(seen.item_sorts)
    item = single(items) if items <= {*_NUMBERS, Sort.TENSOR} else None
    name = item and f"list[{item}]" if sorts == {Sort.SEQUENCE} else single(sorts or {Sort.TENSOR})
    return f"{name} | None" if name and Sort.NONE in seen.sorts else name


def _can_enter(seen: Evaluated, plain: bool) -> bool:
    is_data = {Sort.TENSOR, Sort.ADDRESS}.intersection((*seen.sorts, *seen.item_sorts))
    return bool(_type_of(seen)) or (not plain and seen.can_be_constant and not is_data)


def _can_leave(seen: Evaluated) -> bool:
    return set(seen.sorts) in ({Sort.TENSOR}, {Sort.NONE}) or (seen.sorts, seen.item_sorts) == (
        (Sort.SEQUENCE,),
        (Sort.TENSOR,),
    )


def _can_be_op_itself(body: Region) -> bool:
    function, facts = body.function, body.facts
    assert function
    parameters = parameters_of(function)
    seen = [facts.of(one) for one in parameters]
    fits_schema = all(_type_of(one) and one and not one.needs_gradient for one in seen)
    is_ordinary = body.source.parent(function) is body.source.module and function.name.value.isascii()
    is_ordinary &= all(is_disable(one.decorator) for one in function.decorators)
    is_ordinary &= not any(one.star for one in parameters) and not function.params.posonly_params
    gives_tensors = all((result := facts.of(one.value)) is None or _can_leave(result) for one in body.returns)
    stays_visible = not body.operations and not any(map(facts.has_tensors, body.lifted))
    return fits_schema and is_ordinary and gives_tensors and stays_visible and any(map(facts.has_tensors, parameters))


def _in_place(body: Region, scene: Scene) -> _Candidate:
    source, function = body.source, body.function
    assert function
    spaced = cst.AssignEqual()
    annotated = {}
    for one in parameters_of(function):
        parameter = Parameter(one.name.value, one.name, body.facts.of(one), one)
        annotation = one.annotation or cst.Annotation(cst.parse_expression(_annotation(parameter, body)))
        annotated[one] = one.with_changes(annotation=annotation, equal=spaced if one.default else one.equal)
    patch = Patch(source)
    patch.need("torch")
    patch.replace(function, replaced(function, annotated).with_changes(decorators=[]))
    return _Candidate(scene.draft.patched(patch), source.path, function.name.value, f"Made `{function.name.value}`")


def _extracted(region: Region, scene: Scene) -> _Candidate:
    source, extraction = region.source, Extraction(region)
    parameters = extraction.parameters
    for value in (one.value for one in region.returns):
        if (seen := region.facts.of(value)) and not _can_leave(seen):
            raise Declined(f"it returns {what_is(seen)}")
    for one in parameters:
        if not one.seen or not _can_enter(one.seen, scene.plain):
            raise Declined(f"it needs `{source.code(one.argument)}`, which is {what_is(one.seen)}")
        if one.original and one.original.star and Sort.TENSOR in one.seen.item_sorts:
            raise Declined(f"`*{one.name}` may hold the arguments of any kernel")
    if not any(one.seen and Sort.TENSOR in (*one.seen.sorts, *one.seen.item_sorts) for one in parameters):
        raise Declined("it takes no tensor")
    name, takes_objects = regions.name_for(region, "_op"), not all(_type_of(one.seen) for one in parameters)
    patch = extraction.patch(name, lambda one: f"{one.name}: {_annotation(one, region)}", _detached)
    patch.need("torch", *(["compilecheck"] if takes_objects else []))
    told = [source.code(one.argument) for one in parameters]
    definers = (one for one in each_in(region.function or cst.Pass(), cst.Assign) if one not in region.nodes)
    told += (source.code(one) for one in definers if set(region.assigns(one)) & region.inputs.keys())
    where = f"`{region.function.name.value}`" if region.function else "a lambda"
    return _Candidate(
        scene.draft.patched(patch),
        source.path,
        name,
        f"Moved the launch in {where} into `{name}`, and made that",
        len(region.operations),
        takes_objects,
        is_told_strides=any(".stride(" in code for code in told),
        detached=tuple(one.name for one in parameters if one.seen and one.seen.needs_gradient),
    )


def _annotation(parameter: Parameter, region: Region) -> str:
    """What was seen, widened by what the function's own signature allows."""
    seen, original, source = parameter.seen, parameter.original, region.source
    assert seen
    if not (observed := _type_of(seen)):
        kind = string(seen.class_name, source) if source.is_global(seen.class_name) else "object"
        return f"compilecheck.Constant[{kind}]"
    if not original or not region.function or original.name.value in region.assigns(region.function.body):
        return observed
    words = re.findall(r"\w+", source.code(original.with_changes(name=cst.Name("_"))))
    name = observed.removesuffix(" | None")
    if seen.sorts == (Sort.NONE,) or name == "int":
        name = next((word for word in ("float", "int", "bool", "str") if word in words), name)
    return f"{name} | None" if {"None", "Optional"} & {*words, *observed.split()} else name


def _detached(parameter: Parameter) -> cst.BaseExpression:
    """The kernel never passed a gradient on, and an op without a backward cannot be compiled with one."""
    seen, argument = parameter.seen, parameter.argument
    if not seen or not seen.needs_gradient:
        return argument
    if seen.sorts == (Sort.TENSOR,):
        return called(argument, "detach")
    template = cst.parse_expression(
        "[part.detach() for part in _]" if seen.item_sorts else "None if _ is None else _.detach()"
    )
    return replaced(
        template, {name: argument.deep_clone() for name in each_in(template, cst.Name) if name.value == "_"}
    )


def _function(candidate: _Candidate) -> cst.FunctionDef:
    body = candidate.draft.source(candidate.path).module.body
    return [one for one in body if isinstance(one, cst.FunctionDef) and one.name.value == candidate.name][-1]


def _studied(candidate: _Candidate, scene: Scene) -> tuple[Contract, Entangled]:
    scene.lab.announce(f"learning the contract of `{candidate.name}`")
    patch, function = Patch(candidate.draft.source(candidate.path)), _function(candidate)
    patch.replace(function, decorated(function, CAPTURE))
    events = scene.lab.study(candidate.draft.patched(patch), Study(Topic.CONTRACT))
    samples, entangled, gap = each(events, Sample), last(events, Entangled), last(events, Unchecked)
    if gap or not samples or not entangled:
        raise Declined(gap.reason if gap else "it could not be run on copies of its arguments")
    if entangled.passes_gradients:
        raise Declined("gradients flow through it, and an op would need a backward written by hand")
    if entangled.writes:
        raise Declined(f"it writes to `{entangled.writes[0]}`, which is not one of its arguments")
    contract = infer_contract(samples, is_told_strides=candidate.is_told_strides, can_return_input=not scene.plain)
    if candidate.takes_objects and contract.fake and contract.fake.has_constants:
        raise Declined("the size of its result may depend on an object that a fake cannot be learned from")
    if contract.saw_no_write and candidate.hidden:
        raise Declined("it neither writes nor computes anything that could be seen")
    return contract, entangled


def _step(candidate: _Candidate, contract: Contract, entangled: Entangled, cause: Cause, scene: Scene) -> Step:
    source = candidate.draft.source(candidate.path)
    op = f"{scene.namespace(source)}::{candidate.name.strip('_') or 'launch'}"
    while string(op, source)[1:] in source.module.code:
        op += "_op"
    patch = op_code.as_op(source, _function(candidate), op, contract, scene.plain)
    changes = [*_changes(contract, entangled)]
    edit = Edit(
        f"{candidate.description} the op `{op}`.",
        (cause.finding.rule,),
        tuple(_notes(candidate, contract)),
        " ".join(changes) or None,
    )
    gaps = (
        [NotChecked(f"what `{op}` computes", "no write of its kernel was seen here")] if contract.saw_no_write else []
    )
    return Step(candidate.draft.patched(patch), edit, op, tuple(gaps))


def _notes(candidate: _Candidate, contract: Contract) -> Iterator[str]:
    if contract.saw_no_write:
        yield "No write was seen, as under a stand-in for a GPU, so every tensor is declared as written."
    elif contract.written:
        yield f"It was seen to write {listed(contract.written)}."
    if fake := contract.fake:
        yield fake.evidence
    if contract.contiguous:
        yield f"The kernel already ignored the strides of {listed(contract.contiguous)}, so it now gets dense ones."
    if candidate.detached:
        yield f"The kernel never passed a gradient to {listed(candidate.detached)}, and `detach` now says so."
    if candidate.hidden:
        yield f"The compiler no longer sees {candidate.hidden} torch operation{'s' * (candidate.hidden > 1)} in it."


def _changes(contract: Contract, entangled: Entangled) -> Iterator[str]:
    if contract.guards:
        yield f"The kernel already gave garbage without {listed(contract.guards)}; such a call now raises."
    if contract.fake and contract.fake.limit:
        yield contract.fake.limit
    if contract.shared:
        yield "An op cannot return memory that something else has, so that result is now a copy."
    if entangled.could_pass_gradients:
        yield "Autograd could follow it, though no example needs that. A backward now raises until one is registered."
