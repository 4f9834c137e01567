"""Makes code that takes no tensors run while compiling, instead of being traced."""

import functools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import libcst as cst

from ...model.fixing import Evaluated, Sort
from ...model.report import Edit
from ..codegen.extraction import Extraction
from ..codegen.facts import SCALARS
from ..codegen.growth import Constraints, grown, what_is
from ..codegen.patch import Patch, decorated
from ..codegen.region import Region
from ..codegen.source import Source, each_in, last_name, parameters_of
from ..context import AttemptDepth, Cause, FixContext, Place, Step
from ..draft import Draft
from ..reasons import Declined, Reason
from . import regions
from .writers import changeable_state

_DESCRIPTORS = ("staticmethod", "classmethod", "property", "cached_property")
_HOIST_IN_PLAIN_TORCH = '''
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
class SetUp:
    """Describes a set-up function in a draft, which could be hoisted."""

    draft: Draft
    source: Source
    function: cst.FunctionDef
    subject: str
    arguments: Sequence[Evaluated | None]
    results: Sequence[Evaluated | None]
    beneath: Sequence[Place]
    """These places lead from the function down to the cause."""


def is_cached(function: cst.FunctionDef | None) -> bool:
    return function is not None and any(
        last_name(node.decorator) in ("cache", "lru_cache") for node in function.decorators
    )


def is_lazy(cause: Cause, context: FixContext) -> bool:
    """Return whether the cause's line runs only once anyway."""
    ran = next(filter(None, map(context.facts.of, cause.places[-1].expressions)), None)
    return any(is_cached(place.function) for place in cause.places) or bool(ran and ran.is_first_pass_only)


def can_leave(seen: Evaluated) -> bool:
    return seen.repeats or seen.is_first_pass_only or seen.sorts == (Sort.FUNCTION,)


def set_ups(cause: Cause, context: FixContext) -> Iterator[SetUp]:
    """Yield the functions that could be hoisted: first the one that caches the result, then the narrowest."""
    places = cause.places
    cached = [place for place in places if is_cached(place.function)]
    every_time = [
        place for place in places if (seen := context.facts.of(place.function)) and not seen.is_first_pass_only
    ]
    keeper = cached[-1:] or (every_time[-1:] if is_lazy(cause, context) else [])
    for at in sorted(range(1, len(places)), key=lambda at: (places[at] not in keeper, -at)):
        yield from _whole(places[at:], context)
    for at in sorted(range(len(places)), key=lambda at: (places[at].is_generic, -at)):
        yield from _parts(places[at:], context)


def _can_enter(seen: Evaluated, plain: bool) -> bool:
    """Return whether the value can be an argument. `assume_constant_result` does not tell objects apart."""
    return {*seen.sorts, *seen.item_sorts} <= {*SCALARS, Sort.SEQUENCE} or (not plain and seen.can_be_constant)


def _whole(places: Sequence[Place], context: FixContext) -> Iterator[SetUp]:
    function, source, body = places[0].function, places[0].source, regions.whole_body(places[0], context)
    if not function or not body or source.function_of(function):
        return
    arguments = list(map(context.facts.of, parameters_of(function)))
    is_special = re.fullmatch("__.*__", function.name.value) or each_in(function, cst.Yield)
    is_method = any(isinstance(node, cst.ClassDef) for node in source.ancestors(function))
    fits = all(_can_enter(seen, context.plain) for seen in arguments if seen) and not (context.plain and is_method)
    if fits and not is_special and not any(map(context.facts.has_tensors, body.lifted)):
        results = [context.facts.of(node.value) for node in body.returns]
        yield SetUp(context.draft, source, function, f"`{function.name.value}`", arguments, results, places)


def _parts(places: Sequence[Place], context: FixContext) -> Iterator[SetUp]:
    constraints = Constraints(
        functools.partial(_can_enter, plain=context.plain), can_leave, regions.related_statements(places[0], context)
    )
    seeds = list(regions.seeds(places[0], context, constraints))
    body = regions.whole_body(places[0], context)
    if body and body.returns and not any(map(context.facts.has_tensors, body.nodes)):
        seeds.insert(0, (body, body.statements[-1]))
    for seed, anchor in seeds:
        with context.attempt():
            yield _extracted(grown(seed, anchor, constraints), places, context)


def _extracted(region: Region, places: Sequence[Place], context: FixContext) -> SetUp:
    extraction = Extraction(region)
    for param in extraction.parameters:
        if not param.seen or not _can_enter(param.seen, context.plain):
            raise Declined(Reason.ARGUMENT_TYPE, name=region.source.code(param.argument), kind=what_is(param.seen))
    name = regions.name_for(region, region.break_nodes, "_once")
    draft = context.draft.patched(extraction.patch(name))
    source = draft.source(region.source.path)
    values = [region.expression] if region.expression else [node.value for node in region.returns]
    results = [*map(region.facts.of, values), *(region.seen(output, region.reads_outside) for output in region.outputs)]
    subject = f"`{name}`, with set-up from `{region.function.name.value}`," if region.function else f"`{name}`"
    arguments = [parameter.seen for parameter in extraction.parameters]
    return SetUp(draft, source, source.top_level_function(name), subject, arguments, results, places)


def propose(cause: Cause, context: FixContext) -> Iterator[Step]:
    runs_once = is_lazy(cause, context)
    for set_up in set_ups(cause, context):
        with context.attempt(AttemptDepth.STUDIED):
            rechecks = _must_be_rechecked(set_up, cause, runs_once=runs_once, can_recheck=not context.plain)
            still_runs = "It still runs before each compiled call, and another result compiles the caller again."
            edit = Edit(
                f"{set_up.subject} now runs while compiling, instead of being traced.",
                (cause.finding.rule,),
                (still_runs,) if rechecks else (),
                None if rechecks or runs_once else "It ran at each call. A compiled caller now keeps its first result.",
            )
            for patch in _in_plain_torch(set_up) if context.plain else [_with_hoist(set_up, rechecks)]:
                yield Step(set_up.draft.patched(patch), edit)


def _must_be_rechecked(set_up: SetUp, cause: Cause, *, runs_once: bool, can_recheck: bool) -> bool:
    """Return whether to recheck the result before each call. Decline if it can change and cannot be rechecked."""
    if is_cached(set_up.function):
        if (is_cleared := "cache_clear" in set_up.source.names) and not can_recheck:
            raise Declined(Reason.CLEARABLE_CACHE)
        return is_cleared
    results = [seen for seen in set_up.results if seen and seen.sorts != (Sort.NONE,)]
    if not (results or runs_once):
        raise Declined(Reason.RUNS_FOR_EFFECT)
    if not all(map(can_leave, results)):
        raise Declined(Reason.NEW_RESULT_EACH_CALL)
    code = "\n".join(place.source.code(place.statement) for place in set_up.beneath)
    state, is_steady = changeable_state(set_up.beneath), all(seen.is_steady for seen in results)
    if can_recheck and all(seen.repeats for seen in results):
        return True
    rule = cause.finding.rule
    reads_anew = rule in ("file-io", "subprocess") and "import" not in code and not runs_once
    if state or reads_anew or not (is_steady or runs_once or rule == "source-inspection"):
        doubt = f"`{state}`, which can change" if state else "something that can change"
        raise Declined(Reason.CHANGING_STATE, state=doubt)
    return False


def _decorating(set_up: SetUp, code: str, *modules: str, innermost: bool = False) -> Patch:
    decorators = set_up.function.decorators
    at = len(decorators) if innermost else sum(last_name(node.decorator) in _DESCRIPTORS for node in decorators)
    patch = Patch(set_up.source)
    patch.need(*modules)
    patch.replace(set_up.function, decorated(set_up.function, code, at))
    return patch


def _with_hoist(set_up: SetUp, rechecks: bool) -> Patch:
    return _decorating(set_up, f"compilecheck.hoist{'(recheck=True)' if rechecks else ''}", "compilecheck")


def _in_plain_torch(set_up: SetUp) -> Iterator[Patch]:
    """Yield edits. `assume_constant_result` takes no symbolic number, and its result cannot be called or guarded."""
    simple = {*SCALARS, Sort.SEQUENCE} - {Sort.FLOAT}
    takes_no_number = all(seen and {*seen.sorts, *seen.item_sorts} <= simple - {Sort.INT} for seen in set_up.arguments)
    if takes_no_number and all(seen and {*seen.sorts, *seen.item_sorts} <= simple for seen in set_up.results):
        yield _decorating(set_up, "torch.compiler.assume_constant_result", "torch", innermost=True)
    patch = _decorating(set_up, "_hoist", "functools", "operator", "types", "torch")
    patch.share(set_up.function, _HOIST_IN_PLAIN_TORCH)
    yield patch
