"""Defers a lock that traced code creates, and never takes, until its first use."""

from collections.abc import Iterator

import libcst as cst

from ...model.report import Edit
from ..codegen.patch import Patch, statements
from ..codegen.source import each_in, only_statement
from ..codegen.spelling import string
from ..context import Cause, FixContext, Step

_PROPERTY = """
@property
def {name}(self):
    # Made on first use, since torch.compile cannot. Racing threads get the same one.
    return self.__dict__.setdefault({key}, {lock})
"""


def propose(cause: Cause, context: FixContext) -> Iterator[Step]:
    place = cause.places[-1]
    source, function = place.source, place.function
    match only_statement(place.statement):
        case (
            cst.Assign(
                targets=[cst.AssignTarget(target=cst.Attribute(value=cst.Name("self")) as target)],
                value=cst.Call(args=[]) as lock,
            )
            | cst.AnnAssign(target=cst.Attribute(value=cst.Name("self")) as target, value=cst.Call(args=[]) as lock)
        ):
            name = target.attr.value
        case _:
            return
    files = context.sources_mentioning(name)
    stores = (node for file in files for node in each_in(file.module, cst.Attribute) if file.is_assigned(node))
    is_set_once = [store for store in stores if store.attr.value == name] == [target]
    if function and function.name.value in ("__init__", "__post_init__") and is_set_once:
        getter = statements(_PROPERTY.format(name=name, key=string(name, source), lock=source.code(lock)))[0]
        patch = Patch(source)
        patch.replace(place.statement, [])
        patch.replace(
            function, lambda changed: [changed, getter.with_changes(leading_lines=[cst.EmptyLine(indent=False)])]
        )
        yield Step(
            context.draft.patched(patch), Edit(f"The lock `{name}` is now made on first use.", (cause.finding.rule,))
        )
