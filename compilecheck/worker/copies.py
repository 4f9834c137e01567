"""Running edited copies of the user's files as if they were in place."""

import importlib.machinery
import linecache
import os
import tokenize
from collections.abc import Mapping
from types import CodeType
from typing import Any


def substitute(copies: Mapping[str, str]) -> None:
    """Each keeps its original's path, so that whatever lies beside it is still found."""
    loader: Any = importlib.machinery.SourceFileLoader
    get_code, open_source = loader.get_code, tokenize.open

    def copy_of(path: Any) -> str | None:
        return copies.get(os.path.realpath(path)) if isinstance(path, str) else None

    def get_code_of_copy(self: Any, name: str) -> CodeType | None:
        if not (copy := copy_of(self.path)):
            return get_code(self, name)  # type: ignore[no-any-return]
        with open(copy, "rb") as file:
            return compile(file.read(), self.path, "exec", dont_inherit=True)

    loader.get_code = get_code_of_copy
    # `linecache`, and with it `inspect` and every kernel compiler, reads source through this.
    tokenize.open = lambda filename: open_source(copy_of(filename) or filename)
    linecache.clearcache()
