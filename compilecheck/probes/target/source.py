"""Finds a function's statements from its code object."""

import ast
import functools
import linecache
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import CodeType

Definition = ast.FunctionDef | ast.AsyncFunctionDef
CodeKey = tuple[str, int, str]
Span = tuple[int, int, int, int]
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda)


def key_of(code: CodeType) -> CodeKey:
    """Return a key that is equal for a function and for the continuations that are compiled from its source."""
    return code.co_filename, code.co_firstlineno, code.co_name


@dataclass(frozen=True, eq=False)
class Statement:
    node: ast.stmt
    block: list[ast.stmt]
    parent: "Statement | None"

    def ancestors(self) -> Iterator["Statement"]:
        parent = self.parent
        while parent:
            yield parent
            parent = parent.parent

    @functools.cached_property
    def header(self) -> list[ast.AST]:
        """Return the nodes that this statement evaluates itself, without those of the blocks under it."""
        return list(_walk(self.node, stop_at=(ast.stmt, ast.ExceptHandler, ast.match_case, ast.Lambda)))


@dataclass(eq=False)
class Body:
    definition: Definition
    qualified_name: str
    class_name: str | None
    by_line: dict[int, Statement] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._index(self.definition.body, None)

    def _index(self, block: list[ast.stmt], parent: Statement | None) -> None:
        for node in block:
            statement = Statement(node, block, parent)
            lines = [line for part in statement.header for line in _lines_of(part, node)]
            for line in range(min(lines), max(lines) + 1):
                self.by_line.setdefault(line, statement)
            if not isinstance(node, _SCOPES):
                for inner in _blocks_of(node):
                    self._index(inner, statement)


def in_own_scope(node: ast.AST) -> Iterator[ast.AST]:
    """Yield the node and everything under it, except what nested functions and classes hold."""
    return _walk(node, stop_at=_SCOPES)


def lines_in(file: str) -> list[str]:
    # Python 3.13 files the text of `python -c` under the name that all `exec`ed code has too.
    return [] if file == "<string>" else linecache.getlines(file)


def line_that_binds(file: str, name: str) -> int | None:
    """Return the first line on which a module assigns or imports the name."""
    definitions = _definitions(file)
    for node in sorted(
        _walk(definitions.tree, _SCOPES) if definitions else (), key=lambda node: getattr(node, "lineno", 0)
    ):
        is_assigned = isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store) and node.id == name
        if is_assigned or (isinstance(node, ast.alias) and (node.asname or node.name) == name):
            return int(vars(node)["lineno"])
    return None


def body_of(code: CodeType) -> Body | None:
    """Return the function's body, or `None` for a lambda, a comprehension, or code whose source cannot be read."""
    definitions = _definitions(code.co_filename)
    return definitions.body(code.co_firstlineno, code.co_name) if definitions else None


def callee_at(file: str, line: int, span: Span | None) -> str | None:
    """Return the spelling of what is called at this place, such as `lib.launch`."""
    definitions = _definitions(file)
    calls = definitions.calls.get(span[1] if span else line, []) if definitions else []
    if span:
        # A `with` statement's span ends where the last call in its block does.
        start = (span[0], span[2])
        calls = [call for call in calls if call.end_col_offset == span[3] and (call.lineno, call.col_offset) <= start]
    return _spelling(calls[0].func) if len(calls) == 1 else None


def _spelling(callee: ast.expr) -> str:
    if isinstance(callee, ast.Subscript) and not isinstance(callee.slice, ast.Name | ast.Constant):
        return f"{ast.unparse(callee.value)}[...]"  # a launch grid
    return ast.unparse(callee)


def function_at(file: str, line: int) -> str:
    definitions = _definitions(file)
    return (definitions and definitions.enclosing(line)) or "<module>"


class _Definitions:
    def __init__(self, tree: ast.Module) -> None:
        self.tree = tree
        self._found: dict[tuple[int, str], tuple[Definition, str, str | None]] = {}
        self._bodies: dict[tuple[int, str], Body] = {}
        self.calls: dict[int | None, list[ast.Call]] = {}
        """The key is the line on which the calls end."""
        pending: list[tuple[ast.AST, str, str | None]] = [(tree, "", None)]
        while pending:
            node, prefix, class_name = pending.pop()
            if isinstance(node, ast.Call):
                self.calls.setdefault(node.end_lineno, []).append(node)
            elif isinstance(node, ast.ClassDef):
                prefix, class_name = f"{prefix}{node.name}.", node.name
            elif isinstance(node, Definition):
                first_line = min(part.lineno for part in (node, *node.decorator_list))
                self._found[first_line, node.name] = (node, prefix + node.name, class_name)
                prefix = f"{prefix}{node.name}."
            pending.extend((child, prefix, class_name) for child in ast.iter_child_nodes(node))

    def enclosing(self, line: int) -> str | None:
        around = [
            (node.lineno, name)
            for node, name, _ in self._found.values()
            if node.lineno <= line <= (node.end_lineno or 0)
        ]
        return max(around)[1] if around else None

    def body(self, first_line: int, name: str) -> Body | None:
        key = (first_line, name)
        if key in self._found and key not in self._bodies:
            self._bodies[key] = Body(*self._found[key])
        return self._bodies.get(key)


_parsed: dict[str, tuple[list[str], _Definitions | None]] = {}


def _definitions(file: str) -> _Definitions | None:
    lines = lines_in(file)
    if not lines:
        return None
    # linecache hands out a new list once a file has been edited and reloaded.
    if file not in _parsed or _parsed[file][0] is not lines:
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # they were shown when the file was imported
                _parsed[file] = (lines, _Definitions(ast.parse("".join(lines))))
        except (SyntaxError, ValueError, RecursionError):
            _parsed[file] = (lines, None)
    return _parsed[file][1]


def _walk(root: ast.AST, stop_at: tuple[type, ...]) -> Iterator[ast.AST]:
    pending = [root]
    while pending:
        node = pending.pop()
        yield node
        pending.extend(child for child in ast.iter_child_nodes(node) if not isinstance(child, stop_at))


def _lines_of(part: ast.AST, statement: ast.stmt) -> list[int]:
    if part is statement and (isinstance(part, _SCOPES) or any(_blocks_of(statement))):
        return [statement.lineno]
    return [line for line in (getattr(part, "lineno", None), getattr(part, "end_lineno", None)) if line]


def _blocks_of(node: ast.stmt) -> list[list[ast.stmt]]:
    clauses = [*getattr(node, "handlers", ()), *getattr(node, "cases", ())]
    own = [getattr(node, name, []) for name in ("body", "orelse", "finalbody")]
    return [*own, *(clause.body for clause in clauses)]
