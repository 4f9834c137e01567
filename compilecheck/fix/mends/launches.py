"""The pieces of code around a launch that could be an op."""

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import libcst as cst

from ...model.studies import Sort
from ..declined import Declined
from ..draft import Draft
from ..scene import Place, Scene
from ..syntax.extraction import Extraction, Parameter
from ..syntax.growth import Border, grown, what_is
from ..syntax.patch import Patch, filled, replaced
from ..syntax.region import Region, is_momentary
from ..syntax.source import Source, each_in, parameters_of
from ..syntax.spelling import called
from . import regions, schemas
from .disabling import is_disable

_HANDLES = '''
_OBJECTS = weakref.WeakValueDictionary()


@torch.compiler.assume_constant_result
def _remember(value):
    _OBJECTS[str(id(value))] = value


def _handle(value):
    """An op cannot take an object, so it gets a key under which to find it."""
    _remember(value)
    return str(id(value))
'''


@dataclass(frozen=True)
class Launch:
    """An annotated function at the top level of a draft."""

    draft: Draft
    path: str
    name: str
    description: str
    hidden: int = 0
    """How many of the user's torch operations it takes along."""
    objects: tuple[str, ...] = ()
    """The parameters that no schema has a type for."""
    is_told_strides: bool = False
    detached: tuple[str, ...] = ()

    @property
    def source(self) -> Source:
        return self.draft.source(self.path)

    @property
    def function(self) -> cst.FunctionDef:
        return self.source.top_level_function(self.name)


def launches_at(place: Place, scene: Scene, *, is_target: bool) -> Iterator[Launch]:
    parameters = parameters_of(place.function) if place.function and not is_target else []
    if any(is_momentary(one.name.value) and scene.facts.sorts(one) == {Sort.INT} for one in parameters):
        return  # the caller looks the stream up, and that belongs in the op
    if parameters and (body := regions.whole_body(place, scene)) and _can_be_op_itself(body):
        yield _in_place(body, scene)
    border = Border(schemas.can_enter, schemas.can_leave, regions.companions(place, scene))
    kernels = regions.places_beside(place, scene, ("native-call", "ctypes")) or [place]
    calls = [culprit for one in kernels for culprit in scene.culprits(one)]
    for seed, anchor in regions.seeds(place, scene, border):
        for takes_allocations in (True, False):
            with scene.attempt():
                region = grown(seed, anchor, dataclasses.replace(border, takes_allocations=takes_allocations))
                yield _extracted(region, regions.name_for(region, calls, "_op"), scene)


def _can_be_op_itself(body: Region) -> bool:
    function, facts = body.function, body.facts
    assert function
    parameters = parameters_of(function)
    is_ordinary = (
        body.source.parent(function) is body.source.module
        and "".join([function.name.value, *(one.name.value for one in parameters)]).isascii()
        and all(is_disable(one.decorator) for one in function.decorators)
        and not (function.params.posonly_params or any(one.star for one in parameters))
    )
    fits_schema = all(seen and schemas.type_of(seen) and not seen.needs_gradient for seen in map(facts.of, parameters))
    results = filter(None, (facts.of(one.value) for one in body.returns))
    hides_nothing = not body.operations and not any(map(body.is_data, body.lifted))
    has_tensors = any(map(facts.has_tensors, parameters))
    return is_ordinary and fits_schema and has_tensors and hides_nothing and all(map(schemas.can_leave, results))


def _in_place(body: Region, scene: Scene) -> Launch:
    source, function = body.source, body.function
    assert function
    annotated = {}
    for one in parameters_of(function):
        inferred = schemas.annotation(Parameter(one.name.value, one.name, body.facts.of(one), one), body)
        annotation = one.annotation or cst.Annotation(cst.parse_expression(inferred))
        annotated[one] = one.with_changes(annotation=annotation, equal=cst.AssignEqual() if one.default else one.equal)
    patch = Patch(source)
    patch.need("torch")
    patch.replace(function, replaced(function, annotated).with_changes(decorators=[]))
    return Launch(scene.draft.patched(patch), source.path, function.name.value, f"Made `{function.name.value}`")


def _extracted(region: Region, name: str, scene: Scene) -> Launch:
    extraction = Extraction(region)
    parameters = extraction.parameters
    _require_fit(region, parameters)
    objects = tuple(one.name for one in parameters if not schemas.type_of(one.seen))
    handled = objects if scene.plain else ()
    patch = extraction.patch(
        name,
        lambda one: (
            f"{one.name}_handle: str" if one.name in handled else f"{one.name}: {schemas.annotation(one, region)}"
        ),
        lambda one: filled("_handle(_)", one.argument) if one.name in handled else _detached(one),
        opening="".join(f"{one} = _OBJECTS[{one}_handle]\n" for one in handled),
    )
    patch.need("torch", *(["weakref"] if handled else ["compilecheck"] if objects else []))
    if handled:
        patch.share(region.parts[0], _HANDLES)
    origin = f"`{region.function.name.value}`" if region.function else "a lambda"
    return Launch(
        scene.draft.patched(patch),
        region.source.path,
        name,
        f"Moved the launch in {origin} into `{name}`, and made that",
        len(region.operations),
        tuple(f"{one}_handle" for one in handled) or objects,
        _is_told_strides(region, parameters),
        detached=tuple(one.name for one in parameters if one.seen and one.seen.needs_gradient),
    )


def _require_fit(region: Region, parameters: Sequence[Parameter]) -> None:
    for result in filter(None, (region.facts.of(one.value) for one in region.returns)):
        if not schemas.can_leave(result):
            raise Declined(f"it returns {what_is(result)}")
    for one in parameters:
        if not one.seen or not schemas.can_enter(one.seen):
            raise Declined(f"it needs `{region.source.code(one.argument)}`, which is {what_is(one.seen)}")
        if one.original and one.original.star and one.seen.has_tensors:
            raise Declined(f"`*{one.name}` may hold the arguments of any kernel")
    if not any(one.seen and one.seen.has_tensors for one in parameters):
        raise Declined("it takes no tensor")


def _is_told_strides(region: Region, parameters: Sequence[Parameter]) -> bool:
    assignments = (one for one in each_in(region.function or cst.Pass(), cst.Assign) if one not in region.nodes)
    definers = (one for one in assignments if region.inputs.keys() & region.assigns(one))
    codes = map(region.source.code, (*definers, *(one.argument for one in parameters)))
    return any(".stride(" in code or ".is_contiguous(" in code for code in codes)


def _detached(parameter: Parameter) -> cst.BaseExpression:
    """The kernel never passed a gradient on, and an op without a backward cannot be compiled with one."""
    seen, argument = parameter.seen, parameter.argument
    if not seen or not seen.needs_gradient:
        return argument
    if seen.sorts == (Sort.TENSOR,):
        return called(argument, "detach")
    return filled("[part.detach() for part in _]" if seen.item_sorts else "None if _ is None else _.detach()", argument)
