"""Decides whether the code around a failing import of triton would let the failure escape."""

import ast
import enum
import functools
import itertools
import re
import warnings
from collections.abc import Callable, Iterator

Lacking = Callable[[str, list[str]], list[str | None]]

_STATEMENT = re.compile(r"\n(?=@|(?:def|class|if|try|with|for|from|import)\b)")
_METHOD = re.compile(r"\n(?=    (?:@|def ))")
_TRITON_IS_THERE = re.compile(r"(?i)(\w+\.)*_?(has_triton(_package)?|is_triton_available)(\(\))?|triton is not None")
_TRITON_IS_NOT_THERE = re.compile(rf"(?i)not ({_TRITON_IS_THERE.pattern[4:]})|triton is None")
_CATCH_EVERYTHING = {"ImportError", "Exception", "BaseException"}


class Reach(enum.Enum):
    TRITON_CODE = enum.auto()
    """The import is in a function, which may run only when Triton kernels are generated."""
    EVERY_DEVICE = enum.auto()


def reach_of(text: str, offset: int, lacking: Lacking) -> Reach | None:
    """Return which compiles reach the import on the line at `offset`, or `None` if it is guarded or is not code."""
    path = _path_to_import(text, offset)
    if not path:
        return None
    lacks_module = None in _unmet(path[-1], lacking)
    tolerates_no_triton = False
    for parent, child in itertools.pairwise(path):
        if _is_conditional(parent, child) or _follows_early_exit(parent, child):
            return None
        if isinstance(parent, ast.Try) and child in parent.body:
            caught = {name for handler in parent.handlers for name in _caught(handler)}
            # `except ModuleNotFoundError` does not catch a missing name.
            if caught & _CATCH_EVERYTHING or (lacks_module and "ModuleNotFoundError" in caught):
                return None
            tolerates_no_triton |= "ModuleNotFoundError" in caught
        elif isinstance(parent, ast.Try) and child not in parent.finalbody:
            attempt_fails = any(_unmet(statement, lacking) for statement in parent.body)
            if attempt_fails != (child in parent.handlers):
                return None
    in_function = any(isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) for node in path)
    return Reach.TRITON_CODE if in_function and not tolerates_no_triton else Reach.EVERY_DEVICE


def _path_to_import(text: str, offset: int) -> list[ast.AST]:
    if text.count('"""', 0, offset) % 2:  # a template for generated code
        return []
    start, end = _block(text, offset, _STATEMENT)
    excerpts = [("", start, end), ("", 0, len(text))]
    if text.startswith("class ", start):  # some are thousands of lines long
        first, last = _block(text[start:end], offset - start, _METHOD)
        excerpts.insert(0, ("class _:\n", start + first, start + last))
    # An excerpt fails to parse when a string that holds code has made the cut fall in the wrong place.
    for head, start, end in excerpts:
        if tree := parsed(head + text[start:end]):
            path = [tree, *_descend(tree, head.count("\n") + text.count("\n", start, offset) + 1)]
            return path if isinstance(path[-1], ast.Import | ast.ImportFrom) else []
    return []


def _block(text: str, offset: int, opening: re.Pattern[str]) -> tuple[int, int]:
    start = max((match.end() for match in opening.finditer(text, 0, offset + len("import "))), default=0)
    following = opening.search(text, offset)
    return start, following.end() if following else len(text)


@functools.lru_cache(maxsize=4)
def parsed(source: str) -> ast.Module | None:
    """Return the syntax tree, or `None` if the source is invalid or is written for a newer Python than ours."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return ast.parse(source)
    except (SyntaxError, ValueError):
        return None


def _descend(node: ast.AST, line: int) -> Iterator[ast.AST]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.stmt | ast.ExceptHandler) and child.lineno <= line <= (child.end_lineno or 0):
            yield child
            yield from _descend(child, line)
            return


def _unmet(statement: ast.AST, lacking: Lacking) -> list[str | None]:
    if isinstance(statement, ast.ImportFrom):
        imports = [(statement.module or "", [alias.name for alias in statement.names])]
    else:
        imports = [(alias.name, []) for alias in statement.names] if isinstance(statement, ast.Import) else []
    return [
        name for module, names in imports if module.partition(".")[0] == "triton" for name in lacking(module, names)
    ]


def _is_conditional(parent: ast.AST, child: ast.AST) -> bool:
    if isinstance(parent, ast.If):
        harmless = _TRITON_IS_THERE if child in parent.body else _TRITON_IS_NOT_THERE
        return not harmless.fullmatch(ast.unparse(parent.test))
    return isinstance(parent, ast.With) and any("suppress" in ast.unparse(item) for item in parent.items)


def _follows_early_exit(parent: ast.AST, child: ast.AST) -> bool:
    body = getattr(parent, "body", [])
    earlier = body[: body.index(child)] if child in body else []
    return any(
        isinstance(statement, ast.If)
        and isinstance(statement.body[-1], ast.Return | ast.Raise)
        and not _TRITON_IS_NOT_THERE.fullmatch(ast.unparse(statement.test))
        for statement in earlier
    )


def _caught(handler: ast.ExceptHandler) -> list[str]:
    return re.findall(r"\w+", ast.unparse(handler.type)) if handler.type else ["BaseException"]
