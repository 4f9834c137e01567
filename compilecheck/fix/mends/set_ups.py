"""The pieces of code around a cause that take no tensors, and so could run while compiling."""

import functools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import libcst as cst

from ...model.studies import Evaluated, Sort
from ..declined import Declined, Reason
from ..draft import Draft
from ..scene import Cause, Place, Scene
from ..syntax.extraction import Extraction
from ..syntax.facts import SCALARS
from ..syntax.growth import Border, grown, what_is
from ..syntax.region import Region
from ..syntax.source import Source, each_in, last_name, parameters_of
from . import regions


@dataclass(frozen=True)
class SetUp:
    """A function in a draft."""

    draft: Draft
    source: Source
    function: cst.FunctionDef
    subject: str
    arguments: Sequence[Evaluated | None]
    results: Sequence[Evaluated | None]
    beneath: Sequence[Place]
    """From it to the cause."""


def is_cached(function: cst.FunctionDef | None) -> bool:
    return function is not None and any(
        last_name(one.decorator) in ("cache", "lru_cache") for one in function.decorators
    )


def is_lazy(cause: Cause, scene: Scene) -> bool:
    """Whether the cause's line runs only once anyway."""
    ran = next(filter(None, map(scene.facts.of, cause.places[-1].expressions)), None)
    return any(is_cached(place.function) for place in cause.places) or bool(ran and ran.is_first_pass_only)


def can_leave(seen: Evaluated) -> bool:
    return seen.repeats or seen.is_first_pass_only or seen.sorts == (Sort.FUNCTION,)


def set_ups(cause: Cause, scene: Scene) -> Iterator[SetUp]:
    """The function that keeps the result is best, and after that the narrowest."""
    places = cause.places
    cached = [one for one in places if is_cached(one.function)]
    every_time = [one for one in places if (seen := scene.facts.of(one.function)) and not seen.is_first_pass_only]
    keeper = cached[-1:] or (every_time[-1:] if is_lazy(cause, scene) else [])
    for at in sorted(range(1, len(places)), key=lambda at: (places[at] not in keeper, -at)):
        yield from _whole(places[at:], scene)
    for at in sorted(range(len(places)), key=lambda at: (places[at].is_generic, -at)):
        yield from _parts(places[at:], scene)


def _can_enter(seen: Evaluated, plain: bool) -> bool:
    """`assume_constant_result` does not tell one object from another."""
    return {*seen.sorts, *seen.item_sorts} <= {*SCALARS, Sort.SEQUENCE} or (not plain and seen.can_be_constant)


def _whole(places: Sequence[Place], scene: Scene) -> Iterator[SetUp]:
    function, source, body = places[0].function, places[0].source, regions.whole_body(places[0], scene)
    if not function or not body or source.function_of(function):
        return
    arguments = list(map(scene.facts.of, parameters_of(function)))
    is_special = re.fullmatch("__.*__", function.name.value) or each_in(function, cst.Yield)
    is_method = any(isinstance(one, cst.ClassDef) for one in source.ancestors(function))
    fits = all(_can_enter(seen, scene.plain) for seen in arguments if seen) and not (scene.plain and is_method)
    if fits and not is_special and not any(map(scene.facts.has_tensors, body.lifted)):
        results = [scene.facts.of(one.value) for one in body.returns]
        yield SetUp(scene.draft, source, function, f"`{function.name.value}`", arguments, results, places)


def _parts(places: Sequence[Place], scene: Scene) -> Iterator[SetUp]:
    border = Border(functools.partial(_can_enter, plain=scene.plain), can_leave, regions.companions(places[0], scene))
    seeds = list(regions.seeds(places[0], scene, border))
    if (
        (body := regions.whole_body(places[0], scene))
        and body.returns
        and not any(map(scene.facts.has_tensors, body.nodes))
    ):
        seeds.insert(0, (body, body.statements[-1]))
    for seed, anchor in seeds:
        with scene.attempt():
            yield _extracted(grown(seed, anchor, border), places, scene)


def _extracted(region: Region, places: Sequence[Place], scene: Scene) -> SetUp:
    extraction = Extraction(region)
    for one in extraction.parameters:
        if not one.seen or not _can_enter(one.seen, scene.plain):
            raise Declined(Reason.ARGUMENT_TYPE, name=region.source.code(one.argument), kind=what_is(one.seen))
    name = regions.name_for(region, region.culprits, "_once")
    draft = scene.draft.patched(extraction.patch(name))
    source = draft.source(region.source.path)
    values = [region.expression] if region.expression else [one.value for one in region.returns]
    results = [*map(region.facts.of, values), *(region.seen(one, region.reads_outside) for one in region.outputs)]
    subject = f"`{name}`, with set-up from `{region.function.name.value}`," if region.function else f"`{name}`"
    arguments = [one.seen for one in extraction.parameters]
    return SetUp(draft, source, source.top_level_function(name), subject, arguments, results, places)
