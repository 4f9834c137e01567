"""Set-up that takes no tensors runs while compiling, instead of being traced."""

from collections.abc import Iterator

from ...model.report import Edit
from ...model.studies import Sort
from ..declined import Declined, Reason
from ..scene import Cause, Scene, Step, Weight
from ..syntax.facts import SCALARS
from ..syntax.patch import Patch, decorated
from ..syntax.source import last_name
from .set_ups import SetUp, can_leave, is_cached, is_lazy, set_ups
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


def propose(cause: Cause, scene: Scene) -> Iterator[Step]:
    runs_once = is_lazy(cause, scene)
    for set_up in set_ups(cause, scene):
        with scene.attempt(Weight.STUDIED):
            rechecks = _must_be_rechecked(set_up, cause, runs_once=runs_once, can_recheck=not scene.plain)
            still_runs = "It still runs before each compiled call, and another result compiles the caller again."
            edit = Edit(
                f"{set_up.subject} now runs while compiling, instead of being traced.",
                (cause.finding.rule,),
                (still_runs,) if rechecks else (),
                None if rechecks or runs_once else "It ran at each call. A compiled caller now keeps its first result.",
            )
            for patch in _in_plain_torch(set_up) if scene.plain else [_with_hoist(set_up, rechecks)]:
                yield Step(set_up.draft.patched(patch), edit)


def _must_be_rechecked(set_up: SetUp, cause: Cause, *, runs_once: bool, can_recheck: bool) -> bool:
    """Raises `Declined` unless the result is fixed for the process, or can be looked at before each call."""
    if is_cached(set_up.function):
        if (is_cleared := "cache_clear" in set_up.source.names) and not can_recheck:
            raise Declined(Reason.CLEARABLE_CACHE)
        return is_cleared
    results = [seen for seen in set_up.results if seen and seen.sorts != (Sort.NONE,)]
    if not (results or runs_once):
        raise Declined(Reason.RUNS_FOR_EFFECT)
    if not all(map(can_leave, results)):
        raise Declined(Reason.NEW_RESULT_EACH_CALL)
    code = "\n".join(one.source.code(one.statement) for one in set_up.beneath)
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
    at = len(decorators) if innermost else sum(last_name(one.decorator) in _DESCRIPTORS for one in decorators)
    patch = Patch(set_up.source)
    patch.need(*modules)
    patch.replace(set_up.function, decorated(set_up.function, code, at))
    return patch


def _with_hoist(set_up: SetUp, rechecks: bool) -> Patch:
    return _decorating(set_up, f"compilecheck.hoist{'(recheck=True)' if rechecks else ''}", "compilecheck")


def _in_plain_torch(set_up: SetUp) -> Iterator[Patch]:
    """`assume_constant_result` takes no symbolic number, and returns nothing that can be called or guarded."""
    simple = {*SCALARS, Sort.SEQUENCE} - {Sort.FLOAT}
    takes_no_number = all(seen and {*seen.sorts, *seen.item_sorts} <= simple - {Sort.INT} for seen in set_up.arguments)
    if takes_no_number and all(seen and {*seen.sorts, *seen.item_sorts} <= simple for seen in set_up.results):
        yield _decorating(set_up, "torch.compiler.assume_constant_result", "torch", innermost=True)
    patch = _decorating(set_up, "_hoist", "functools", "operator", "types", "torch")
    patch.share(set_up.function, _HOIST_IN_PLAIN_TORCH)
    yield patch
