"""Collects the changes to one file, and applies them all at once."""

import re
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar, cast

import libcst as cst

from ..reasons import Declined, Reason
from .source import Source, dotted, each_in, is_docstring, only_statement, walk

N = TypeVar("N", bound=cst.CSTNode)
Replacement = cst.CSTNode | Sequence[cst.CSTNode] | Callable[[Any], Any]
"""A replacement is a node, several or none, or a function that gets the node with its children already changed."""
_GAP = (cst.EmptyLine(indent=False),) * 2


def statements(code: str) -> list[cst.BaseStatement]:
    """Parse statements, which take on the line ends and the indentation of the file that they are put in."""
    module = cst.parse_module(code)
    return [*(first.with_changes(leading_lines=module.header) for first in module.body[:1]), *module.body[1:]]


def definition(code: str) -> cst.FunctionDef:
    return cst.ensure_type(statements(code)[0], cst.FunctionDef)


def filled(template: str, value: cst.BaseExpression) -> cst.BaseExpression:
    """Parse the template as an expression, and put the value in place of each `_`."""
    expression = cst.parse_expression(template)
    blanks = (name for name in each_in(expression, cst.Name) if name.value == "_")
    return replaced(expression, {name: value.deep_clone() for name in blanks})


def replaced(node: N, replacements: Mapping[Any, Replacement]) -> N:
    return cast(N, node.visit(_Replacer(replacements)))


def after_docstring(function: cst.FunctionDef, added: Sequence[cst.BaseStatement]) -> cst.FunctionDef:
    body = function.body
    if isinstance(body, cst.SimpleStatementSuite):
        body = cst.IndentedBlock([cst.SimpleStatementLine(body.body)], header=body.trailing_whitespace)
    start = int(is_docstring(body.body[0]))
    return function.with_changes(body=body.with_changes(body=[*body.body[:start], *added, *body.body[start:]]))


def decorated(function: cst.FunctionDef, code: str, at: int = 0) -> cst.FunctionDef:
    decorator = definition(f"@{code}\ndef _(): pass").decorators[0]
    return function.with_changes(decorators=[*function.decorators[:at], decorator, *function.decorators[at:]])


class _Replacer(cst.CSTTransformer):
    def __init__(self, replacements: Mapping[cst.CSTNode, Replacement]) -> None:
        self._replacements = replacements

    def on_leave(self, original_node: Any, updated_node: Any) -> Any:
        new = self._replacements.get(original_node, updated_node)
        new = new(updated_node) if callable(new) else new
        return cst.FlattenSentinel(new) if isinstance(new, list | tuple) else new


class Patch:
    def __init__(self, source: Source) -> None:
        self.source = source
        self._replacements: dict[cst.CSTNode, Replacement] = {}
        self._before: dict[cst.CSTNode, list[cst.BaseStatement]] = {}
        self._after: dict[cst.CSTNode, list[cst.BaseStatement]] = {}
        self._imports: dict[str, None] = {}

    def replace(self, node: cst.CSTNode, new: Replacement) -> None:
        self._replacements[node] = new

    def define_before(self, node: cst.CSTNode, definitions: Iterable[cst.BaseStatement]) -> None:
        """Add the definitions at the top level, above the statement that holds the node."""
        self._before.setdefault(self.source.top_statement(node), []).extend(definitions)

    def define_after(self, node: cst.CSTNode, definitions: Iterable[cst.BaseStatement]) -> None:
        self._after.setdefault(self.source.top_statement(node), []).extend(definitions)

    def share(self, node: cst.CSTNode, code: str) -> None:
        """Define helpers above the node, or move them there if an earlier change has put them below."""
        helpers, body = statements(code), self.source.module.body
        spelled = [self.source.code(statement).strip() for statement in (*helpers, *body)]
        present = [
            line for line, text in zip(body, spelled[len(helpers) :], strict=True) if text in spelled[: len(helpers)]
        ]
        if len(present) < len(helpers):
            if taken := next(
                (name for name in re.findall(r"(?m)^(?:def )?(_\w+)", code) if self.source.is_global(name)), None
            ):
                raise Declined(Reason.NAME_TAKEN, name=taken)
        elif body.index(present[-1]) < body.index(self.source.top_statement(node)):
            return
        self._replacements |= dict.fromkeys(present, ())
        self._before.setdefault(self.source.top_statement(node), [])[:0] = helpers

    def need(self, *modules: str) -> None:
        self._imports |= dict.fromkeys(modules)

    @property
    def has_changes(self) -> bool:
        return bool(self._nodes())

    def content(self) -> bytes:
        source, body = self.source, list[cst.BaseStatement]()
        first_changed = min(map(source.module.body.index, map(source.top_statement, self._nodes())))
        head = self._with_imports(list(source.module.body[:first_changed]))
        follows_new_import = len(head) > first_changed and _is_import(head[-1])
        needs_gap = follows_new_import and not source.module.body[first_changed].leading_lines
        for original in source.module.body[first_changed:]:
            changed: Any = original.visit(_Replacer(self._replacements))
            lines = list(changed) if isinstance(changed, cst.FlattenSentinel) else [changed]
            before, after = self._before.get(original, []), self._after.get(original, [])
            if lines and (before or needs_gap):
                lines[0] = _with_gap(lines[0])
            body += [*map(_with_gap, before), *lines, *map(_with_gap, after)]
            needs_gap = bool(after) and bool(lines)
        return source.module.with_changes(body=[*head, *body]).bytes

    def _nodes(self) -> list[cst.CSTNode]:
        return [*self._replacements, *self._before, *self._after]

    def _with_imports(self, head: list[cst.BaseStatement]) -> list[cst.BaseStatement]:
        for module in self._imports:
            if any(_imports(line, module) for line in head):
                continue
            if self.source.is_global(module) and not _is_imported_anywhere(self.source, module):
                raise Declined(Reason.NAME_TAKEN, name=module)
            _insert_import(head, module)
        return head


def _with_gap(statement: Any) -> Any:
    lines = list(statement.leading_lines)
    while lines and not lines[0].comment:
        del lines[0]
    return statement.with_changes(leading_lines=[*_GAP, *lines])


def _is_import(line: cst.CSTNode) -> bool:
    return isinstance(only_statement(line), cst.Import | cst.ImportFrom)


def _imports(line: cst.CSTNode, module: str) -> bool:
    statement = only_statement(line)
    aliases = statement.names if isinstance(statement, cst.Import) else ()
    return any(dotted(alias.name).partition(".")[0] == module and not alias.asname for alias in aliases)


def _is_imported_anywhere(source: Source, module: str) -> bool:
    return any(_imports(node, module) for node in walk(source.module))


def _insert_import(head: list[cst.BaseStatement], module: str) -> None:
    """Insert an import where isort would among the plain imports of its kind, or after the first run of imports."""
    new = statements(f"import {module}")[0]
    start = next((at for at, line in enumerate(head) if _is_import(line)), int(bool(head) and is_docstring(head[0])))
    end = next((at for at in range(start, len(head)) if not _is_import(head[at])), len(head))
    alike = {}
    for at in range(start, end):
        if isinstance(statement := only_statement(head[at]), cst.Import):
            name = dotted(statement.names[0].name)
            if (name.partition(".")[0] in sys.stdlib_module_names) == (module in sys.stdlib_module_names):
                alike[at] = name
    following = next((at for at, name in alike.items() if name > module), None)
    if following is None and not alike and module in sys.stdlib_module_names:
        following = next((at for at in range(start, end) if not _is_future(head[at])), None)
    if following is None:
        gap = [] if alike or not end else [cst.EmptyLine(indent=False)]
        head.insert(max(alike, default=end - 1) + 1, new.with_changes(leading_lines=gap))
        return
    lines = list(cst.ensure_type(head[following], cst.SimpleStatementLine).leading_lines)
    blank = next((at for at, line in enumerate(lines) if line.comment), len(lines))
    kept = lines[blank:] if alike else [cst.EmptyLine(indent=False), *lines[blank:]]
    head[following : following + 1] = [
        new.with_changes(leading_lines=lines[:blank]),
        head[following].with_changes(leading_lines=kept),
    ]


def _is_future(line: cst.CSTNode) -> bool:
    statement = only_statement(line)
    return isinstance(statement, cst.ImportFrom) and dotted(statement.module or line) == "__future__"
