"""Adds guards, written in Python, to the frame that Dynamo is compiling."""

import functools
import threading
import weakref
from collections.abc import Callable, Mapping
from types import CodeType
from typing import Any

from torch._guards import CompileContext

Locals = Mapping[str, object]
"""Holds the variables of the frame that is about to run."""
Holds = Callable[[Locals], bool]

_GUARDS = "compilecheck_guards"
_thread = threading.local()


class _Guards(list[tuple[Holds, str]]):
    """Holds the guards of one graph.

    Dynamo can keep a graph's guard manager long after the graph, so that refers to them only weakly. They are kept
    among the clean-ups of the graph's code, which Dynamo calls and drops when that code is freed.
    """

    def __init__(self) -> None:
        self.root: Any = None
        self.first_guarded: dict[str, int] = {}
        """Maps each source of Dynamo's guards to the number of our guards installed before it was first read."""

    def __call__(self) -> None:
        self.clear()

    def note_sources(self, output: Any) -> None:
        for source in guarded_sources(output):
            self.first_guarded.setdefault(name_of(source), len(self))


def install(output: Any, holds: Holds, text: str) -> None:
    """Make the graph depend on `holds`. Such guards run in the order of these calls, and before Dynamo's own."""
    _guards_of(output).append((holds, text))


def _guards_of(output: Any) -> _Guards:
    from torch._dynamo.guards import install_guard
    from torch._dynamo.source import GlobalStateSource

    if _GUARDS not in vars(output):
        vars(output)[_GUARDS] = guards = _Guards()
        output.cleanups.append(guards)
        reference = weakref.ref(guards)

        def COMPILECHECK(builder: Any, guard: Any) -> None:  # Dynamo's logs name a guard after this function
            if alive := reference():
                alive.root = builder.guard_manager.root
                for at, (_, description) in enumerate(alive):
                    add_guard(alive.root.add_lambda_guard, functools.partial(_holds, reference, at), description)

        # Export evaluates the sources of its guards after it has dropped the graph's code.
        vars(COMPILECHECK)["kept"] = output.export and guards
        install_guard(GlobalStateSource().make_guard(COMPILECHECK))
    found: _Guards = vars(output)[_GUARDS]
    return found


def _holds(reference: "weakref.ref[_Guards]", at: int, variables: Locals) -> bool:
    guards = reference()
    return bool(guards and (getattr(_thread, "is_nested", False) or guards[at][0](variables)))


def reaches_this_point(output: Any) -> Holds:
    """Return a check of the guards that Dynamo has installed so far, for use inside the next guard of `install`.

    They hold for a call in which plain Python would get as far as the trace is now.
    """
    guards = _guards_of(output)
    guards.note_sources(output)
    output.add_graph_finalizer(lambda module: guards.note_sources(output))
    reference, count = weakref.ref(guards), len(guards)

    @functools.cache
    def earlier_guards() -> Any:
        alive: Any = reference()
        return alive.root.clone_manager(lambda manager: alive.first_guarded.get(manager.get_source(), 0) <= count)

    def holds(variables: Locals) -> bool:
        _thread.is_nested = True  # the clone has our guards too, and the earlier ones have just held
        try:
            return bool(earlier_guards().check(variables))
        finally:
            _thread.is_nested = False

    return holds


def guarded_sources(output: Any) -> set[Any]:
    """Return the sources of Dynamo's guards, and those through which it reaches them."""
    sources = set()
    for guard in output.guards:
        source = guard.originating_source
        while source is not None and source not in sources:
            sources.add(source)
            source = getattr(source, "base", None)
    return sources


def add_guard(add: Callable[..., None], holds: Callable[..., bool], text: str) -> None:
    try:
        add(holds, [text], None)
    except TypeError:  # before guards had a user stack
        add(holds, [text])


def is_only_checking() -> bool:
    """Return whether a guard runs for a compile that tests or explains it, with no call to follow."""
    return CompileContext.try_get() is not None


def name_of(source: Any) -> str:
    """Return the expression, such as `L['self'].config`, by which Dynamo reaches a value."""
    return str(source.name() if callable(source.name) else source.name)


def reader(output: Any, source: Any) -> Callable[[Locals], Any]:
    """Return a function that evaluates the source for a call."""
    from torch._dynamo.guards import _get_closure_vars

    return functools.partial(_evaluate, _compiled(name_of(source)), output.global_scope, _get_closure_vars())


@functools.lru_cache(2**14)
def _compiled(expression: str) -> CodeType:
    return compile(expression, "<source>", "eval")


def _evaluate(code: CodeType, scope: dict[str, object], helpers: Mapping[str, object], variables: Locals) -> Any:
    return eval(code, {"G": scope, "L": variables}, helpers)
