"""Resolves the names that torch imports from triton against triton's source.

Inductor alone is over 10 MB of Python, so regular expressions find the imports, and only the code around one
that does not resolve is parsed.
"""

import ast
import functools
import os
import re
from collections.abc import Iterator

from .distributions import entries, read_text
from .facts import MissingName
from .guards import Reach, parsed, reach_of

_COMPILER_FOLDERS = ("_inductor", "_dynamo", "_functorch", "_higher_order_ops", "_library", "utils")
_IMPORTS = (  # apart, since a pattern that starts with literal text is searched for much faster
    re.compile(r"from (triton(?:\.\w+)*) import +(\([^)]*\)|.*)"),
    re.compile(r"import (triton(?:\.\w+)+)()"),
)
_COMMENT = re.compile(r"#.*")
_CANNOT_BE_READ = re.compile(r"import \*|^def __getattr__|globals\(\)|sys\.modules", re.MULTILINE)


def missing_names(torch: str, triton: str) -> Iterator[MissingName]:
    source_of = _Source(triton)
    for path, text in _files_that_import_triton(torch):
        for match in (found for pattern in _IMPORTS for found in pattern.finditer(text)):
            start = text.rfind("\n", 0, match.start()) + 1
            if text[start : match.start()].strip():
                continue
            module = match[1]
            names = [part.split()[0] for part in _COMMENT.sub("", match[2]).strip("() ").split(",") if part.split()]
            lacking = source_of.lacking(module, names)
            reach = reach_of(text, start, source_of.lacking) if lacking else None
            for name in lacking if reach else ():
                file = os.path.relpath(path, os.path.dirname(torch))
                yield MissingName(module, name, file, text.count("\n", 0, start) + 1, reach is Reach.EVERY_DEVICE)


def _files_that_import_triton(torch: str) -> Iterator[tuple[str, str]]:
    for part in _COMPILER_FOLDERS:
        for folder, subfolders, files in os.walk(os.path.join(torch, part)):
            subfolders[:] = sorted(name for name in subfolders if name != "__pycache__")
            for path in (os.path.join(folder, name) for name in sorted(files) if name.endswith(".py")):
                try:
                    with open(path, "rb") as file:
                        content = file.read()
                except OSError:
                    continue
                if b"from triton" in content or b"import triton." in content:
                    yield path, content.decode(errors="replace")


class _Source:
    """Reads the installed triton's source. A name that the source cannot rule out is assumed to exist."""

    def __init__(self, folder: str) -> None:
        self._site = os.path.dirname(folder)
        self._text = functools.cache(read_text)
        self._entries = functools.cache(entries)

    def lacking(self, module: str, names: list[str]) -> list[str | None]:
        """Return the names that the module lacks, or `[None]` if the module itself is missing."""
        path = self._site
        for part in module.split("."):
            if part == "_C" or path.endswith(".py"):
                return []
            found = self._member(path, part)
            if found is None:
                return [None]
            if not found.endswith(".py") and not os.path.isdir(found):
                return []  # compiled
            path = found
        text = self._text(path if path.endswith(".py") else os.path.join(path, "__init__.py"))
        return [
            name for name in names if name.isidentifier() and not self._member(path, name) and not _binds(text, name)
        ]

    def _member(self, folder: str, name: str) -> str | None:
        paths = [os.path.join(folder, entry) for entry in self._entries(folder) if entry.partition(".")[0] == name]
        return next((path for path in paths if not path.endswith(".pyi")), None)


def _binds(text: str, name: str) -> bool:
    if name.startswith("__") and name != "__version__":
        return True  # every module has a __file__
    if name not in text:
        return bool(_CANNOT_BE_READ.search(text))
    if f"\ndef {name}(" in text or f"\nclass {name}(" in text or f"\nclass {name}:" in text or f"\n{name} = " in text:
        return True
    bound = _bound_names(text)
    return bound is None or name in bound or bool(_CANNOT_BE_READ.search(text))


@functools.lru_cache(maxsize=32)
def _bound_names(text: str) -> frozenset[str] | None:
    tree = parsed(text)
    if tree is None:
        return None
    pending: list[ast.AST] = [tree]
    names = set()
    while pending:
        node = pending.pop()
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            names.add(node.name)
        elif isinstance(node, ast.alias):
            names.add(node.asname or node.name.partition(".")[0])
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            names.add(node.id)
        else:
            pending.extend(ast.iter_child_nodes(node))
    return frozenset(names)
