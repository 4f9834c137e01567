"""Holds the user's files as `fix` would leave them."""

import difflib
import io
import os
import tokenize
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from ..model.errors import UsageError
from ..model.files import write_atomically
from .codegen.patch import Patch
from .codegen.source import Source, parsed


@dataclass(frozen=True)
class Draft:
    originals: dict[str, bytes] = field(default_factory=dict)
    """This maps each real path to the file's content when it was first read. All drafts of a run share it."""
    edited: Mapping[str, bytes] = field(default_factory=dict)

    def content(self, path: str) -> bytes:
        if path not in self.originals:
            self.originals[path] = _read(path)
        return self.edited.get(path, self.originals[path])

    def source(self, path: str) -> Source:
        return parsed(path, self.content(path))

    def patched(self, *patches: Patch) -> "Draft":
        return Draft(self.originals, {**self.edited, **{patch.source.path: patch.content() for patch in patches}})

    def new_lines(self, path: str, earlier: "Draft") -> set[int]:
        before, after = earlier.content(path).splitlines(), self.content(path).splitlines()
        matcher = difflib.SequenceMatcher(None, before, after, autojunk=False)
        return {n + 1 for kind, _, _, start, end in matcher.get_opcodes() if kind != "equal" for n in range(start, end)}

    def changed_text(self, earlier: "Draft") -> frozenset[bytes]:
        """Return the lines that only one of the two drafts has. They identify an edit, wherever it is applied."""
        added = (set(self.content(path).splitlines()) ^ set(earlier.content(path).splitlines()) for path in self.edited)
        return frozenset().union(*added)

    def diff(self, names: Mapping[str, str]) -> str:
        return "".join(line for path in sorted(self.edited) for line in self._diff_of(path, names[path]))

    def _diff_of(self, path: str, name: str) -> Iterator[str]:
        before, after = (_lines(content) for content in (self.originals[path], self.edited[path]))
        old, new = (name, name) if os.path.isabs(name) else (f"a/{name}", f"b/{name}")
        for line in difflib.unified_diff(before, after, old, new):
            yield line if line.endswith("\n") else f"{line}\n\\ No newline at end of file\n"

    def write(self) -> None:
        """Write every edited file, or none of them if any write fails."""
        for path, original in self.originals.items():
            if path in self.edited:
                require_writable(path)
            if _read(path) != original:
                raise UsageError(f"`{path}` changed while `fix` was running, so nothing was written. Run it again.")
        begun = []
        try:
            for path, content in self.edited.items():
                begun.append(path)
                write_atomically(Path(path), content)
        except BaseException:  # an interrupt, too, must not leave only some files written
            for path in begun:
                if _read(path) != self.originals[path]:
                    write_atomically(Path(path), self.originals[path])
            raise


def require_writable(path: str) -> None:
    if not (os.access(path, os.W_OK) and os.access(os.path.dirname(path), os.W_OK)):
        raise UsageError(f"`{path}` or its folder is read-only, so nothing was written.")


def _read(path: str) -> bytes:
    try:
        return Path(path).read_bytes()
    except OSError as error:
        raise UsageError(f"cannot read `{path}`: {error.strerror}.") from None


def _lines(content: bytes) -> list[str]:
    """Split the content into lines as `patch` does, keeping the line ends and any byte order mark."""
    encoding, _ = tokenize.detect_encoding(io.BytesIO(content).readline)
    return [line.decode(encoding.removesuffix("-sig")) for line in io.BytesIO(content)]
