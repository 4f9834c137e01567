"""Makes a decorator give each function that it wraps a code object of its own."""

from collections.abc import Iterator

import libcst as cst

from ...model.report import Edit
from ..codegen.patch import Patch, decorated, statements
from ..context import Cause, FixContext, Step


def propose(cause: Cause, context: FixContext) -> Iterator[Step]:
    place = cause.places[-1]
    source, wrapper = place.source, place.statement if isinstance(place.statement, cst.FunctionDef) else place.function
    if wrapper is None or not (decorator := source.function_of(wrapper)):
        return
    patch, name = Patch(source), wrapper.name.value
    if context.plain:
        remark = "\n# torch.compile counts recompiles for each code object.\n"
        patch.replace(wrapper, [wrapper, *statements(f"{remark}{name}.__code__ = {name}.__code__.replace()")])
    else:
        patch.need("compilecheck")
        patch.replace(wrapper, decorated(wrapper, "compilecheck.with_own_code", len(wrapper.decorators)))
    description = (
        f"Each function under `{decorator.name.value}` now has its own code object, and so its own recompile limit."
    )
    yield Step(context.draft.patched(patch), Edit(description, (cause.finding.rule,)))
