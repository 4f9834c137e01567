"""Adds guards, written in Python, to the frame that Dynamo is compiling."""

import functools
import weakref
from collections.abc import Callable, Mapping
from types import CodeType
from typing import Any

from torch._guards import CompileContext

Locals = Mapping[str, object]
"""The variables of the frame that is about to run."""
Holds = Callable[[Locals], bool]

_GUARDS = "compilecheck_guards"


class _Guards(list[tuple[Holds, str]]):
    """The guards of one graph.

    Dynamo can keep a graph's guard manager long after the graph, so that refers to them only weakly. They are kept
    among the clean-ups of the graph's code, which Dynamo calls and drops when that code is freed.
    """

    def __call__(self) -> None:
        self.clear()


def install(output: Any, holds: Holds, text: str) -> None:
    """Make the graph depend on `holds`. Such guards run in the order of these calls, and before Dynamo's own."""
    from torch._dynamo.guards import install_guard
    from torch._dynamo.source import GlobalStateSource

    if _GUARDS not in vars(output):
        vars(output)[_GUARDS] = guards = _Guards()
        output.cleanups.append(guards)
        reference = weakref.ref(guards)

        def COMPILECHECK(builder: Any, guard: Any) -> None:  # Dynamo's logs name a guard after this function
            for at, (_, description) in enumerate(reference() or ()):
                add = builder.guard_manager.root.add_lambda_guard
                add_guard(add, functools.partial(_holds, reference, at), description)

        install_guard(GlobalStateSource().make_guard(COMPILECHECK))
    vars(output)[_GUARDS].append((holds, text))


def _holds(reference: "weakref.ref[_Guards]", at: int, variables: Locals) -> bool:
    guards = reference()
    return bool(guards and guards[at][0](variables))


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
