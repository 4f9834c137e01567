"""Runs a hoisted function while its caller is compiled, and guards the graph that uses its result."""

import contextlib
import functools
import inspect
import itertools
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from types import CodeType, FunctionType, SimpleNamespace
from typing import Any

import torch

from .._torch.wrapping import guards, real_calls
from .._torch.wrapping.stale_reads import ReadValues
from .._torch.wrapping.trace import Trace
from .._torch.wrapping.traced_values import Outside
from ..model.log import log_error, may_raise
from ..values.classes import LITERALS
from .keeping import keep
from .keys import kinds
from .keys.code_state import CodeState
from .keys.state import State
from .keys.trees import Tree, from_trace, from_tree, leaves_of
from .keys.uses import uses_of_parameter

Arguments = dict[int | str, Any]
"""Holds a call's arguments, by position or by name."""

RESULTS = SimpleNamespace()
"""Holds a weak reference to each `Result`. Dynamo guards what it reads here, which it would not do for a constant."""

_numbers = itertools.count()
_PLAIN_NUMBERS: dict[type, type] = {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}


class Result:
    """Holds what a run returned or, in parts, what it raised."""

    def __init__(self, value: Any, error: Exception | None = None) -> None:
        self.value = value
        call: tuple[Any, Any] = (None, ()) if error is None else _constructor_call(error)
        self.error_class, self.error_args = call
        self.error_attributes = () if error is None else tuple(vars(error).items())


def _constructor_call(error: Exception) -> tuple[Any, Any]:
    """Return a class and arguments that make the error again. Its own `__init__` may take other ones."""
    kind: Any = type(error)
    args = error.__reduce__()[1]
    with may_raise(f"Making a {kind.__name__}"):  # the user's `__init__` and `__str__` may raise anything
        if str(kind(*args)) == str(error):
            return kind, args
    return _taking_any_arguments(kind), error.args


@functools.cache
def _taking_any_arguments(kind: type) -> type:
    return type(kind.__name__, (kind,), {"__init__": Exception.__init__, "__module__": kind.__module__})


class Hoisted:
    """Stands for the function in traced code, where Dynamo would look inside the function itself."""

    def __init__(self, function: Callable[..., Any], wrapper: CodeType, *, recheck: bool) -> None:
        self.function, self.wrapper = function, wrapper
        self.subject = f"the hoisted function `{getattr(function, '__qualname__', type(function).__name__)}`"
        self.is_cached = hasattr(function, "cache_clear")
        self.runs_each_time = recheck or self.is_cached
        """A function with a cache is cheap to ask, and only it knows whether its cache was cleared."""
        self.never_settles = False
        """Two runs in a row have changed what it reads from its arguments."""
        self._body = function.__wrapped__ if self.is_cached else function  # type: ignore[attr-defined]

    def run(self, arguments: Arguments) -> Result:
        args = [value for key, value in arguments.items() if isinstance(key, int)]
        kwargs = {key: value for key, value in arguments.items() if isinstance(key, str)}
        try:
            return Result(self.function(*args, **kwargs))
        except Exception as error:  # the caller gets it
            return Result(None, error)

    def state_of(self, arguments: Arguments, state: State | None = None) -> State:
        """Return what the function can read from these arguments, its defaults and what is bound to it."""
        state, body = state or State(), self._body
        for key, value in arguments.items():
            state.add(value, uses_of_parameter(body, key))
        if isinstance(body, FunctionType):
            return state.add((body.__defaults__, body.__kwdefaults__))
        return state.add((body.args, body.keywords) if isinstance(body, functools.partial) else body)

    def cache_size(self) -> object:
        info = getattr(self.function, "cache_info", None)
        return info and info().currsize

    def name_of(self, key: int | str) -> str:
        names = (
            self._body.__code__.co_varnames[: self._body.__code__.co_argcount] if inspect.isfunction(self._body) else ()
        )
        name = names[key] if isinstance(key, int) and key < len(names) else key
        return f"the argument {f'`{name}`' if isinstance(name, str) else name + 1} of {self.subject}"


@dataclass
class _Run:
    result: Result
    changed_arguments: bool
    advances: list[real_calls.Action]
    """These actions set the random number generators to where the run left them."""


def run_for_export(hoisted: Hoisted, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Run the function for a non-strict export, whose fake tensors and symbolic sizes must not end up in a cache."""
    args, kwargs = _with_plain_numbers(args), {name: _with_plain_numbers(value) for name, value in kwargs.items()}
    reads_tensors = hoisted.state_of({**dict(enumerate(args)), **kwargs}).tensors  # type: ignore[dict-item]
    with contextlib.nullcontext() if reads_tensors else real_calls.outside_of_export():
        return hoisted.function(*args, **kwargs)


def _with_plain_numbers(value: Any) -> Any:
    if type(value) in (tuple, torch.Size):
        return type(value)(map(_with_plain_numbers, value))
    return _PLAIN_NUMBERS[type(value)](value) if type(value) in _PLAIN_NUMBERS else value


def name_of_result(trace: Trace, wrapped: Outside, positional: Sequence[Any], keywords: Sequence[Any]) -> str:
    """Run the function for a traced call, and return the attribute of `RESULTS` that has its result."""
    hoisted: Hoisted = wrapped.value
    if hoisted.never_settles:
        hoisted.never_settles = False
        raise RuntimeError(
            f"{hoisted.subject} changes what it reads from its arguments each time that it runs, so it cannot run only "
            "while compiling. Make that change in its caller."
        )
    trees = {key: from_trace(tree, hoisted.name_of(key)) for key, tree in (*enumerate(positional), *keywords)}
    arguments = {key: from_tree(tree, _value_now) for key, tree in trees.items()}
    _refuse_pending_writes(trace, hoisted, arguments)
    # After a restart, Dynamo meets the same calls again in the same order.
    counts, runs = trace.for_this_attempt("hoisted"), trace.for_this_compile("hoisted")
    call = hoisted, hoisted.state_of(arguments).key
    number = counts.get(call, 0)
    run = runs.get((call, number)) or (runs.get((call, 0)) if _can_be_shared(runs.get((call, 0))) else None)
    if run is None:
        run = _run(trace, hoisted, trees, arguments, functools.partial(_remember, runs, hoisted, arguments, counts))
    call = hoisted, hoisted.state_of(arguments).key
    counts[call] = counts.get(call, 0) + 1
    if id(run) not in counts:
        counts[id(run)] = True
        real_calls.before_the_first_run(trace, run.advances)
    guard = _Guard(trace, hoisted, trees, arguments, run)
    trace.guard(guard.holds, f"{hoisted.subject} has the arguments that it ran with")
    return guard.name


def _remember(runs: dict[Any, _Run], hoisted: Hoisted, arguments: Arguments, counts: dict[Any, int], run: _Run) -> None:
    call = hoisted, hoisted.state_of(arguments).key
    runs[call, counts.get(call, 0)] = run


def _can_be_shared(run: _Run | None) -> bool:
    """Return whether two calls may get the same result, which requires that nothing can change it."""
    if run is None or run.advances or run.changed_arguments:
        return False
    return isinstance(run.result.value, FunctionType) or not State().add(run.result.value).read


def _value_now(leaf: object) -> object:
    return leaf.value if isinstance(leaf, Outside) else leaf


def _refuse_pending_writes(trace: Trace, hoisted: Hoisted, arguments: Arguments) -> None:
    """Raise if the function reads what the traced code has assigned, which Dynamo applies only after the graph."""
    if writes := trace.pending_writes():
        state = hoisted.state_of(arguments, CodeState()).add(hoisted.function)
        changed = [writes[place] for place in state.touches(writes)]
        if name := (changed[0] if changed else trace.written_tensor(state.tensors)):
            raise RuntimeError(
                f"{hoisted.subject} uses `{name}`, which the compiled code changes before it calls the function. The "
                "function would see the earlier value, so pass the new one as an argument."
            )


def _run(
    trace: Trace, hoisted: Hoisted, trees: dict[int | str, Tree], arguments: Arguments, remember: Callable[[_Run], None]
) -> _Run:
    # Only the objects from outside are the caller's own. The containers that the traced code made are copies.
    own = [leaf.value for tree in trees.values() for leaf in leaves_of(tree) if isinstance(leaf, Outside)]
    copies = {key: State.of_copy(arguments[key], own) for key, (kind, _) in trees.items() if kind is not None}
    before, read = hoisted.state_of(arguments), ReadValues(trace, trace.caller_of(hoisted.wrapper))
    generators, has_same_settings = real_calls.RandomState(), real_calls.torch_settings()
    with real_calls.as_in_the_program(trace):
        result = hoisted.run(arguments)
    run = _Run(result, hoisted.state_of(arguments).atoms != before.atoms, generators.advances())
    if not has_same_settings():
        raise RuntimeError(f"{hoisted.subject} changes one of torch's global settings. Change it before compiling.")
    for key, content in copies.items():
        if State.of_copy(arguments[key], own) != content:
            raise RuntimeError(
                f"{hoisted.name_of(key)} is made or changed inside compiled code, so the function gets a copy, and it "
                "has changed that copy. Have the function return what it would write."
            )
    changes = list(read.changes())
    if stale := [change.name for change in changes if not change.is_harmless or (change.name and run.advances)]:
        raise RuntimeError(
            f"{hoisted.subject} changes `{stale[0]}`, which the compiled code has already read. Have the function do "
            "that reading itself, and return the value."
        )
    remember(run)
    if changes:
        read.restart()
    return run


@dataclass(frozen=True)
class _Place:
    """Says where a later call has the object that was in this place of an argument."""

    read: Callable[[guards.Locals], Any]
    kind: type


class _Guard:
    """Guards a hoisted call. It runs before Dynamo's guards, so that those check the result it puts in `RESULTS`."""

    def __init__(
        self, trace: Trace, hoisted: Hoisted, trees: dict[int | str, Tree], arguments: Arguments, run: _Run
    ) -> None:
        self.name = f"result_{next(_numbers)}"
        self._hoisted, self._trees = hoisted, {key: _with_places(tree) for key, tree in trees.items()}
        self._is_loaded = functools.cache(trace.bytecode_loads(self.name))
        state = hoisted.state_of(arguments)
        # A tensor can change without a trace, and a function that keeps its result in an argument is cheap to ask.
        cannot_compare = bool(state.tensors) or not state.is_complete
        has_own_cache = run.changed_arguments or _is_held(run.result.value, state)
        is_used_up = any(isinstance(part, Iterator) for part in State().add(run.result.value).objects)
        self._runs_each_time = hoisted.runs_each_time or cannot_compare or has_own_cache or is_used_up
        # A run that stores something must not happen for a call that takes another graph.
        may_store = has_own_cache or bool(state.written) or (hoisted.is_cached and bool(state.read))
        self._is_reached = trace.reaches_this_point() if may_store else None
        self._after_last_run = state.key, hoisted.cache_size()
        self._modes = real_calls.Modes.now()
        self._expected = None if self._runs_each_time else state.key
        self._unsettled = state.atoms if run.changed_arguments and not hoisted.runs_each_time else None
        self._content: Hashable = None
        self._publish(run.result, arguments)
        weakref.finalize(self, vars(RESULTS).pop, self.name, None).atexit = False

    def holds(self, variables: guards.Locals) -> bool:
        try:
            arguments = {key: from_tree(tree, functools.partial(_read, variables)) for key, tree in self._trees.items()}
        except Exception as error:  # the frame's variables may be anything, since Dynamo's own guards come later
            log_error("The guard on a hoisted call", error)
            return False
        if not self._runs_each_time and self._hoisted.state_of(arguments).key != self._expected:
            return False
        if guards.is_only_checking() or not (self._runs_each_time or self._is_spent()):
            return True
        is_second_run = self._unsettled is not None and self._hoisted.state_of(arguments).atoms == self._unsettled
        is_new = self._is_reached and self._storage(arguments) != self._after_last_run
        if self._is_reached and is_new and not self._is_reached(variables):
            return False
        earlier, result = self._result(), self._modes.call(functools.partial(self._hoisted.run, arguments))
        if is_new:
            self._after_last_run = self._storage(arguments)
        if is_second_run:
            self._hoisted.never_settles = self._hoisted.state_of(arguments).atoms != self._unsettled
            if self._hoisted.never_settles:
                self._runs_each_time, self._expected = False, None
                return False
            self._unsettled = None
        if earlier is None or earlier.value is not result.value:
            self._publish(result, arguments)
        else:  # the function hands out one object, so whoever changes that changes it for every caller
            self._content = None
        return True

    def _storage(self, arguments: Arguments) -> tuple[Hashable, object]:
        return self._hoisted.state_of(arguments).key, self._hoisted.cache_size()

    def _is_spent(self) -> bool:
        """Return whether the result is gone, or has been changed by the compiled code or by its caller."""
        result = self._result()
        if result is None:
            return True
        return self._content is not None and self._is_loaded() and State().add(result.value).key != self._content

    def _publish(self, result: Result, arguments: Arguments) -> None:
        is_literal = type(result.value) in LITERALS
        self._result = keep(result, () if is_literal else _objects_among(arguments), self)
        self._content = None if is_literal or self._runs_each_time else State().add(result.value).key
        setattr(RESULTS, self.name, weakref.ref(result))


def _objects_among(arguments: Arguments) -> list[object]:
    return [*arguments.values(), *State(opens_objects=False).add(list(arguments.values())).objects]


def _with_places(tree: Tree) -> Tree:
    kind, content = tree
    if kind is not None:
        return kind, tuple(map(_with_places, content))
    return None, _Place(content.read, type(content.value)) if isinstance(content, Outside) else content


def _read(variables: guards.Locals, leaf: object) -> object:
    if not isinstance(leaf, _Place):
        return leaf
    if type(value := leaf.read(variables)) is not leaf.kind:
        raise TypeError
    return value


def _is_held(result: object, arguments: State) -> bool:
    parts = result if type(result) is tuple else [result]
    return any(arguments.holds(part) and not kinds.is_definition(part) for part in parts)
