"""Turns the rest of a running function into a function that Dynamo can trace.

A continuation takes the frame's variables as its parameters and keeps the original's file, name and
line numbers. It is only ever traced, never run.
"""

import __future__

import ast
import copy
import itertools
import types
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from ..target.source import Body, Statement, in_own_scope

_SUSPENDS = (ast.Yield, ast.YieldFrom, ast.Await, ast.AsyncFor, ast.AsyncWith)
Node = TypeVar("Node", bound=ast.AST)


@dataclass(frozen=True)
class Continuation:
    function: Callable[..., object]
    variables: tuple[object, ...]


def from_statement(frame: types.FrameType, body: Body, statement: Statement) -> Continuation | None:
    """Return a continuation of the statement and all that is certain to follow it.

    It ends with the enclosing loop, `with` or `try`: what comes after depends on an iterator or a
    context that a frame does not give away, and is asked about once the real run gets there.
    """
    nodes = statement.block[statement.block.index(statement.node) :]
    while (outer := statement.parent) and isinstance(outer.node, ast.If | ast.Match):
        nodes += outer.block[outer.block.index(outer.node) + 1 :]
        statement = outer
    return _build(frame, body, nodes)


def of_header(frame: types.FrameType, body: Body, statement: Statement) -> Continuation | None:
    """Return a continuation of the statement alone, with the blocks under it left empty."""
    node = statement.node
    leave: list[ast.stmt] = [_at(node, ast.Return(None))]
    if isinstance(node, ast.If | ast.While):
        node = _at(node, ast.If(node.test, leave, []))
    elif isinstance(node, ast.For):
        node = _at(node, ast.For(node.target, node.iter, leave, []))
    elif isinstance(node, ast.With):
        node = _at(node, ast.With(node.items, leave))
    elif isinstance(node, ast.Match):
        node = _at(node, ast.Expr(node.subject))
    elif hasattr(node, "handlers"):
        return None
    return _build(frame, body, [node])


def _build(frame: types.FrameType, body: Body, nodes: list[ast.stmt]) -> Continuation | None:
    nodes = list(itertools.takewhile(_never_suspends, nodes))
    if not nodes:
        return None
    code = frame.f_code
    variables = {name: value for name, value in frame.f_locals.items() if name.isidentifier()}
    receiver = code.co_varnames[0] if code.co_argcount and "__class__" in variables else None
    block = [_Detach(receiver).visit(node) for node in copy.deepcopy(nodes)]

    # A loop that runs once gives `break` and `continue` somewhere to go.
    once = ast.For(ast.Name("__once__", ast.Store()), ast.Constant("1"), block, [])
    shared = [name for node in in_own_scope(body.definition) if isinstance(node, ast.Global) for name in node.names]
    definition = ast.parse(f"def {code.co_name}({', '.join(variables)}): pass").body[0]
    assert isinstance(definition, ast.FunctionDef)
    ast.increment_lineno(definition, code.co_firstlineno - 1)
    definition.body = [*([ast.Global(shared)] if shared else []), _at(nodes[0], once)]

    outermost: ast.stmt = definition
    if body.class_name:  # so that private names are mangled as they were
        outermost = ast.parse(f"class {body.class_name}: pass").body[0]
        assert isinstance(outermost, ast.ClassDef)
        outermost.body = [definition]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        compiled = compile(
            ast.fix_missing_locations(ast.Module([outermost], [])),
            code.co_filename,
            "exec",
            flags=code.co_flags & __future__.annotations.compiler_flag,
            dont_inherit=True,
        )
    for _ in range(2 if body.class_name else 1):
        compiled = next(constant for constant in compiled.co_consts if isinstance(constant, types.CodeType))
    cells = tuple(types.CellType() for _ in compiled.co_freevars)
    function = types.FunctionType(compiled, frame.f_globals, code.co_name, None, cells)
    return Continuation(function, tuple(variables.values()))


class _Detach(ast.NodeTransformer):
    """Rewrites what only works in the function's original place."""

    def __init__(self, receiver: str | None) -> None:
        self._receiver = receiver

    def visit_Nonlocal(self, node: ast.stmt) -> ast.stmt:
        return _at(node, ast.Pass())

    visit_Global = visit_Nonlocal

    def visit_FunctionDef(self, node: ast.AST) -> ast.AST:
        return node

    visit_AsyncFunctionDef = visit_ClassDef = visit_FunctionDef

    def visit_Call(self, node: ast.Call) -> ast.AST:
        if self._receiver and isinstance(node.func, ast.Name) and node.func.id == "super" and not node.args:
            node.args = [_at(node, ast.Name(name, ast.Load())) for name in ("__class__", self._receiver)]
        return self.generic_visit(node)


def _never_suspends(statement: ast.stmt) -> bool:
    if isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef):
        return True
    return not any(isinstance(node, _SUSPENDS) for node in in_own_scope(statement))


def _at(original: ast.AST, node: Node) -> Node:
    return ast.copy_location(node, original)
