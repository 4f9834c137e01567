"""Parses a file, and looks up the positions, parents and scopes of its nodes."""

import functools
from collections.abc import Iterator
from typing import TypeVar

import libcst as cst
from libcst.metadata import (
    BuiltinScope,
    CodeRange,
    ExpressionContext,
    ExpressionContextProvider,
    GlobalScope,
    MetadataWrapper,
    ParentNodeProvider,
    PositionProvider,
    Scope,
    ScopeProvider,
)

from ...model.request import format_size
from ..reasons import Declined, Reason

LARGEST_FILE = 2**20
N = TypeVar("N", bound=cst.CSTNode)
_SHORTEST_LINE, _LONGEST_LINE = 88, 120


def walk(node: cst.CSTNode) -> Iterator[cst.CSTNode]:
    pending = [node]
    while pending:
        yield (node := pending.pop())
        pending += reversed(node.children)


def each_in(node: cst.CSTNode, kind: type[N]) -> list[N]:
    return [part for part in walk(node) if isinstance(part, kind)]


def dotted(node: cst.CSTNode) -> str:
    """Return `a.b.c` for such a chain of names. Any other node in the chain leaves a gap, as in `.b.c`."""
    if isinstance(node, cst.Attribute):
        return f"{dotted(node.value)}.{node.attr.value}"
    return node.value if isinstance(node, cst.Name) else ""


def last_name(node: cst.CSTNode) -> str:
    """Return the last part of the name of a callee or a decorator, with or without arguments."""
    return dotted(node.func if isinstance(node, cst.Call) else node).rpartition(".")[2]


def parameters_of(function: cst.FunctionDef) -> list[cst.Param]:
    return [child for child in function.params.children if isinstance(child, cst.Param)]


def only_statement(line: cst.CSTNode) -> cst.BaseSmallStatement | None:
    return line.body[0] if isinstance(line, cst.SimpleStatementLine) and len(line.body) == 1 else None


def is_docstring(line: cst.CSTNode) -> bool:
    statement = only_statement(line)
    return isinstance(statement, cst.Expr) and isinstance(statement.value, cst.BaseString)


@functools.lru_cache(16)
def parsed(path: str, content: bytes) -> "Source":
    return Source(path, content)


class Source:
    def __init__(self, path: str, content: bytes) -> None:
        if len(content) > LARGEST_FILE:
            raise Declined(Reason.FILE_TOO_LARGE, limit=format_size(LARGEST_FILE))
        try:
            self.module = cst.parse_module(content)
        except (cst.ParserSyntaxError, UnicodeError, RecursionError) as error:
            raise Declined(Reason.UNREADABLE_FILE, error=str(error).splitlines()[0]) from None
        if self.module.bytes != content:
            raise Declined(Reason.FILE_WOULD_CHANGE)
        self.path = path
        wrapper = MetadataWrapper(self.module, unsafe_skip_copy=True)
        self._positions, self._parents = wrapper.resolve(PositionProvider), wrapper.resolve(ParentNodeProvider)
        self._scopes, self._contexts = wrapper.resolve(ScopeProvider), wrapper.resolve(ExpressionContextProvider)

    @functools.cached_property
    def names(self) -> frozenset[str]:
        return frozenset(name.value for name in each_in(self.module, cst.Name))

    @functools.cached_property
    def line_length(self) -> int:
        return min(max(_SHORTEST_LINE, *map(len, self.module.code.splitlines())), _LONGEST_LINE)

    @functools.cached_property
    def quote(self) -> str:
        quotes = [string.quote for string in each_in(self.module, cst.SimpleString)]
        return "'" if quotes.count("'") > quotes.count('"') else '"'

    def code(self, node: cst.CSTNode) -> str:
        return self.module.code_for_node(node)

    def span(self, node: cst.CSTNode) -> CodeRange:
        return self._positions[node]

    def covers(self, node: cst.CSTNode, line: int) -> bool:
        return self.span(node).start.line <= line <= self.span(node).end.line

    def parent(self, node: cst.CSTNode) -> cst.CSTNode:
        return self._parents[node]

    def ancestors(self, node: cst.CSTNode) -> Iterator[cst.CSTNode]:
        while node is not self.module:
            yield (node := self._parents[node])

    def is_within(self, node: cst.CSTNode, outer: cst.CSTNode) -> bool:
        return node is outer or outer in self.ancestors(node)

    def top_statement(self, node: cst.CSTNode) -> cst.SimpleStatementLine | cst.BaseCompoundStatement:
        statement = [node, *self.ancestors(node)][-2]
        assert isinstance(statement, cst.SimpleStatementLine | cst.BaseCompoundStatement)
        return statement

    def function_of(self, node: cst.CSTNode) -> cst.FunctionDef | None:
        return next((ancestor for ancestor in self.ancestors(node) if isinstance(ancestor, cst.FunctionDef)), None)

    def statement_at(self, line: int) -> cst.BaseStatement | None:
        """Return the innermost statement that covers the line and stands directly in a block."""
        found, pending = None, list(self.module.children)
        while pending:
            node = pending.pop()
            if not isinstance(node, cst.BaseExpression) and self.covers(node, line):
                is_listed = isinstance(self.parent(node), cst.IndentedBlock | cst.Module)
                found = node if isinstance(node, cst.BaseStatement) and is_listed else found
                pending = list(node.children)
        return found

    def top_level_function(self, name: str) -> cst.FunctionDef:
        return [node for node in self.module.body if isinstance(node, cst.FunctionDef) and node.name.value == name][-1]

    def block_of(self, statement: cst.CSTNode) -> list[cst.BaseStatement]:
        block = self.parent(statement)
        assert isinstance(block, cst.IndentedBlock | cst.Module)
        return list(block.body)

    def is_read(self, node: cst.CSTNode) -> bool:
        parent = self.parent(node)
        is_label = (isinstance(parent, cst.Arg) and parent.keyword is node) or isinstance(parent, cst.NameItem)
        return self._contexts.get(node) is ExpressionContext.LOAD and not is_label

    def is_assigned(self, node: cst.CSTNode) -> bool:
        return self._contexts.get(node) in (ExpressionContext.STORE, ExpressionContext.DEL)

    def home_of(self, name: cst.Name) -> cst.CSTNode | None:
        """Return the function, lambda or comprehension that owns the variable, or `None` for a global or a built-in."""
        scope: Scope | None = self._scopes.get(name)
        owners = (assignment.scope for assignment in (scope[name.value] if scope else ()))
        owner = next((candidate for candidate in owners if not isinstance(candidate, GlobalScope | BuiltinScope)), None)
        return getattr(owner, "node", None)

    def is_global(self, name: str) -> bool:
        scope = self._scopes[self.module]
        return scope is not None and bool(scope.assignments[name])
