"""Reads the code and the comments on each line of a user's file."""

import ast
import contextlib
import functools
import io
import os
import tokenize
import warnings
from collections import defaultdict

_LAYOUT = (tokenize.NL, tokenize.NEWLINE, tokenize.INDENT, tokenize.DEDENT, tokenize.ENDMARKER)


class SourceFile:
    def __init__(self, text: str) -> None:
        self.text = text
        self.comments: dict[int, str] = {}
        self._lines = text.split("\n")
        self._statements: dict[int, range] = {}
        first = None
        with contextlib.suppress(tokenize.TokenError, SyntaxError):
            for token in tokenize.generate_tokens(io.StringIO(text).readline):
                line, column = token.start
                if token.type == tokenize.COMMENT:
                    self.comments[line], self._lines[line - 1] = token.string, self._lines[line - 1][:column]
                elif token.type == tokenize.NEWLINE and first:
                    lines, first = range(first, line + 1), None
                    self._statements.update(dict.fromkeys(lines, lines))
                elif token.type not in _LAYOUT:
                    first = first or line

    def statement_at(self, line: int) -> range:
        """Return the lines of the statement or, for one with a block, of its header."""
        return self._statements.get(line, range(line, line + 1))

    def code_at(self, line: int) -> str:
        return " ".join("".join(self._lines[line - 1 : line]).split())

    def lines_with(self, code: str) -> list[int]:
        return self._lines_by_code.get(canonical(code), [])

    def earlier_copies(self, line: int) -> int:
        """Count the lines above this one, in the same function, that hold the same code."""
        start = max((function.start for function in self._functions if line in function), default=1)
        return sum(start <= other < line for other in self.lines_with(self.code_at(line)))

    @functools.cached_property
    def _lines_by_code(self) -> dict[str, list[int]]:
        lines = defaultdict(list)
        for number, code in enumerate(self._lines, 1):
            lines[canonical(code)].append(number)
        return lines

    @functools.cached_property
    def _functions(self) -> list[range]:
        with contextlib.suppress(SyntaxError, ValueError), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            definitions = (ast.FunctionDef, ast.AsyncFunctionDef)
            nodes = (node for node in ast.walk(ast.parse(self.text)) if isinstance(node, definitions))
            return [range(node.lineno, (node.end_lineno or 0) + 1) for node in nodes]
        return []


def canonical(code: str) -> str:
    """Return the code without the spacing and the quote style, which a formatter may change."""
    return "".join(code.split()).replace("'", '"')


def source_file(path: str) -> SourceFile | None:
    try:
        status = os.stat(path)
        return _read(path, (status.st_mtime_ns, status.st_size)) if os.path.isfile(path) else None
    except (OSError, SyntaxError, ValueError):
        return None


@functools.lru_cache(256)
def _read(path: str, version: object) -> SourceFile:
    with tokenize.open(path) as file:
        return SourceFile(file.read())
