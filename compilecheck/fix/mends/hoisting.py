"""Set-up that takes no tensors runs while compiling, instead of being traced."""

import functools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import libcst as cst

from ...model.report import Edit
from ...model.studies import Evaluated, Sort
from ..declined import Declined
from ..draft import Draft
from ..scene import Cause, Place, Scene, Step
from ..syntax.extraction import Extraction
from ..syntax.facts import SCALARS
from ..syntax.growth import Border, grown, what_is
from ..syntax.patch import Patch, decorated, statements
from ..syntax.region import Region
from ..syntax.source import Source, each_in, last_name, parameters_of
from . import regions
from .writers import changeable_state

_CACHES = ("cache", "lru_cache")
_DESCRIPTORS = ("staticmethod", "classmethod", "property", "cached_property")
_ASKS_THE_MACHINE = re.compile(
    r"uname|lscpu|nvcc|ptxas|hipcc|hipconfig|rocminfo|rocm_agent_enumerator|(amdgpu|offload)-arch|compute_cap|"
    r"--version|-dump(version|machine)|/proc/cpuinfo"
)
_LOCAL_DECORATOR = "_hoist"
_LOCAL_DEFINITION = '''
_HOISTED = types.SimpleNamespace()


def _hoist(function):
    """Under torch.compile, run the function while compiling instead of tracing it."""

    @torch.compiler.assume_constant_result
    def shelve(*args, **kwargs):
        # Dynamo can call and guard an attribute, but not a constant function's result.
        name = f"result_{len(vars(_HOISTED))}"
        setattr(_HOISTED, name, function(*args, **kwargs))
        return name

    @functools.wraps(function)
    def call(*args, **kwargs):
        if not torch.compiler.is_dynamo_compiling():
            return function(*args, **kwargs)
        args = [operator.index(arg) if type(arg) is int else arg for arg in args]
        return getattr(_HOISTED, shelve(*args, **kwargs))

    for name in ("cache_clear", "cache_info"):
        if hasattr(function, name):
            setattr(call, name, getattr(function, name))
    return call
'''


@dataclass(frozen=True)
class _Candidate:
    draft: Draft
    path: str
    line: int
    """Of the function, in that draft."""
    subject: str
    arguments: Sequence[Evaluated | None]
    results: Sequence[Evaluated | None]
    beneath: Sequence[Place]


def propose(cause: Cause, scene: Scene) -> Iterator[Step]:
    """The function that caches the result is best, and after that the narrowest."""
    facts = scene.facts
    ran = next(filter(None, map(facts.of, cause.places[-1].expressions)), None)
    cached = [place for place in cause.places if _is_cached(place.function)]
    is_lazy = bool(cached) or bool(ran and ran.is_first_pass_only)
    every_time = [one for one in cause.places if (seen := facts.of(one.function)) and not seen.is_first_pass_only]
    first = cached[-1:] or (every_time[-1:] if is_lazy else [])
    inner_first = list(reversed(cause.places))
    for make, places in (
        (_decorating, [*first, *(p for p in inner_first if p not in first)]),
        (_extracting, sorted(inner_first, key=lambda place: place.is_generic)),
    ):
        for place in places:
            for candidate in make(place, cause, scene):
                with scene.attempt():
                    yield from _steps(
                        candidate, cause, scene, is_lazy=is_lazy, is_cached=place in cached and make is _decorating
                    )


def _is_cached(function: cst.FunctionDef | None) -> bool:
    return function is not None and any(last_name(one.decorator) in _CACHES for one in function.decorators)


def _can_enter(seen: Evaluated, plain: bool) -> bool:
    """`assume_constant_result` does not tell one object from another."""
    sorts = {*seen.sorts, *seen.item_sorts} - {Sort.SEQUENCE}
    return sorts <= SCALARS or (not plain and seen.can_be_constant and not sorts & {Sort.TENSOR, Sort.ADDRESS})


def _can_leave(seen: Evaluated) -> bool:
    return seen.repeats or seen.is_first_pass_only or seen.sorts == (Sort.FUNCTION,)


def _decorating(place: Place, cause: Cause, scene: Scene) -> Iterator[_Candidate]:
    function, source, body = place.function, place.source, regions.whole_body(place, scene)
    if not function or not body or place is cause.places[0] or source.function_of(function):
        return
    arguments = [scene.facts.of(one) for one in parameters_of(function)]
    is_special = re.fullmatch("__.*__", function.name.value) or each_in(function, cst.Yield)
    takes_objects = any(seen and not _can_enter(seen, scene.plain) for seen in arguments)
    is_method = isinstance(
        source.parent(source.parent(function)) if source.parent(function) is not source.module else None, cst.ClassDef
    )
    if not (
        is_special or takes_objects or (scene.plain and is_method) or any(map(scene.facts.has_tensors, body.lifted))
    ):
        results = [scene.facts.of(one.value) for one in body.returns]
        line, beneath = source.span(function.name).start.line, cause.places[cause.places.index(place) :]
        yield _Candidate(scene.draft, source.path, line, f"`{function.name.value}`", arguments, results, beneath)


def _extracting(place: Place, cause: Cause, scene: Scene) -> Iterator[_Candidate]:
    border = Border(functools.partial(_can_enter, plain=scene.plain), _can_leave, regions.companions(place, scene))
    body = regions.whole_body(place, scene)
    is_whole = body and body.returns and not any(map(scene.facts.has_tensors, body.nodes))
    for seed, anchor in (
        *([(body, body.statements[-1])] if body and is_whole else []),
        *regions.seeds(place, scene, border),
    ):
        with scene.attempt():
            yield _extracted(grown(seed, anchor, border), cause.places[cause.places.index(place) :], scene)


def _extracted(region: Region, beneath: Sequence[Place], scene: Scene) -> _Candidate:
    source, extraction = region.source, Extraction(region)
    for one in extraction.parameters:
        if not one.seen or not _can_enter(one.seen, scene.plain):
            raise Declined(f"it needs `{source.code(one.argument)}`, which is {what_is(one.seen)}")
    name = regions.name_for(region, "_once")
    draft = scene.draft.patched(extraction.patch(name))
    moved = draft.source(source.path)
    helper = next(one for one in moved.module.body if isinstance(one, cst.FunctionDef) and one.name.value == name)
    values = [region.expression] if region.expression else [one.value for one in region.returns]
    results = [*map(region.facts.of, values), *(region.seen(one, region.reads_outside) for one in region.outputs)]
    subject = f"`{name}`, with set-up from `{region.function.name.value}`," if region.function else f"`{name}`"
    arguments = [one.seen for one in extraction.parameters]
    return _Candidate(draft, source.path, moved.span(helper.name).start.line, subject, arguments, results, beneath)


def _steps(candidate: _Candidate, cause: Cause, scene: Scene, *, is_lazy: bool, is_cached: bool) -> Iterator[Step]:
    results = [seen for seen in candidate.results if seen and seen.sorts != (Sort.NONE,)]
    if not is_lazy and not results:
        raise Declined("it runs for its effect, which has to happen at each call")
    if not is_cached and not all(map(_can_leave, results)):
        raise Declined("its result is another at each call")
    code = "\n".join(one.source.code(one.statement) for one in candidate.beneath)
    state = None if is_lazy else changeable_state(candidate.beneath)
    is_steady = all(seen.is_steady for seen in results)
    is_fixed = is_lazy or (not state and is_steady and bool(_ASKS_THE_MACHINE.search(code)))
    rechecks = not is_fixed and not scene.plain and all(seen.repeats for seen in results)
    if not (is_fixed or rechecks):
        reads_a_file = cause.finding.rule == "file-io" and "import" not in code
        is_built = cause.finding.rule == "source-inspection"
        if state or reads_a_file or not (is_steady or is_built):
            doubt = f"`{state}`, which can change" if state else "something that can change"
            raise Declined(f"its result depends on {doubt}. If that is fixed for the process, cache the function")

    description = f"{candidate.subject} now runs while compiling, instead of being traced."
    if rechecks:
        note = "It still runs before each compiled call, and another result compiles the caller again."
        edit = Edit(description, (cause.finding.rule,), (note,))
    else:
        once = "It ran at each call. Compiled calls now keep its first result for the same arguments."
        edit = Edit(description, (cause.finding.rule,), changes_behaviour=None if is_lazy else once)
    source = candidate.draft.source(candidate.path)
    function = source.statement_at(candidate.line)
    assert isinstance(function, cst.FunctionDef)
    for patch in _patches(source, function, candidate, plain=scene.plain, rechecks=rechecks):
        yield Step(candidate.draft.patched(patch), edit)


def _patches(
    source: Source, function: cst.FunctionDef, candidate: _Candidate, *, plain: bool, rechecks: bool
) -> Iterator[Patch]:
    def decorating(code: str, at: int, *modules: str) -> Patch:
        patch = Patch(source)
        patch.need(*modules)
        patch.replace(function, decorated(function, code, at))
        return patch

    outermost = sum(last_name(one.decorator) in _DESCRIPTORS for one in function.decorators)
    if not plain:
        yield decorating(f"compilecheck.hoist{'(recheck=True)' if rechecks else ''}", outermost, "compilecheck")
        return
    # By itself, `assume_constant_result` takes no symbolic number, and what it returns cannot be called or guarded.
    takes_numbers = any(
        not seen or {Sort.INT, Sort.FLOAT} & {*seen.sorts, *seen.item_sorts} for seen in candidate.arguments
    )
    sorts = {
        sort for seen in candidate.results for sort in ((*seen.sorts, *seen.item_sorts) if seen else [Sort.OBJECT])
    }
    if not takes_numbers and sorts <= {*SCALARS, Sort.SEQUENCE} - {Sort.FLOAT}:
        yield decorating("torch.compiler.assume_constant_result", len(function.decorators), "torch")
    patch = decorating(_LOCAL_DECORATOR, outermost, "functools", "operator", "types", "torch")
    own = [one for one in source.module.body if isinstance(one, cst.FunctionDef) and one.name.value == _LOCAL_DECORATOR]
    if not own:
        patch.define_before(function, statements(_LOCAL_DEFINITION))
    elif source.span(own[0]).start.line > candidate.line:
        at = source.module.body.index(own[0])
        for statement in (moved := source.module.body[at - 1 : at + 1]):
            patch.replace(statement, [])
        patch.define_before(function, moved)
    yield patch
