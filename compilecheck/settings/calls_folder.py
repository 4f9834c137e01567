"""Creates, reads and tidies the folder of recorded calls. It reads no values, which need torch."""

import json
import os
import time
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import msgspec

from ..model.errors import UsageError
from ..model.files import read_text, require_within, write_atomically
from ..model.recorded import CALL, DRAFT, FORMAT, HEADER, MANIFEST, OPS, REACHED, Header, Reached, belongs_to

T = TypeVar("T")
_LARGEST_TEXT = 2**26
_RUN = "[0-9a-f]" * 16


@dataclass(frozen=True)
class _Version:
    format: int


@dataclass(frozen=True)
class _Manifest:
    format: int
    package: str


@dataclass(frozen=True)
class RecordedCall:
    path: str
    header: Header


@dataclass(frozen=True)
class Recording:
    package: str
    calls: tuple[RecordedCall, ...]
    reached: tuple[Reached, ...]


@dataclass(frozen=True)
class CallsFolder:
    path: Path
    package: str

    @classmethod
    def existing(cls, path: Path) -> "CallsFolder":
        if not path.is_dir():
            raise UsageError(f"--from: there is no folder `{path}`.")
        if not (file := path / MANIFEST).is_file():
            raise UsageError(f"--from: `{path}` has no {MANIFEST}, so `survey --record` did not write it.")
        text = read_text(file, _LARGEST_TEXT)
        if (found := _parsed(text, _Version, file).format) != FORMAT:
            raise UsageError(
                f"`{path}` has format {found}, and this release reads format {FORMAT}. Upgrade compilecheck."
            )
        return cls(path, _parsed(text, _Manifest, file).package)

    @classmethod
    def for_recording(cls, path: Path, package: str) -> "CallsFolder":
        try:
            path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UsageError(f"--record: cannot make the folder `{path}`: {error.strerror}.") from None
        if not os.access(path, os.W_OK):
            raise UsageError(f"--record: `{path}` cannot be written.")
        if not os.path.lexists(path / MANIFEST):
            write_atomically(path / MANIFEST, json.dumps({"format": FORMAT, "package": package}).encode() + b"\n")
        return cls.existing(path).of_package(package)

    def of_package(self, package: str) -> "CallsFolder":
        if package != self.package:
            raise UsageError(f"`{self.path}` holds the calls of `{self.package}`, not of `{package}`.")
        return self

    def new_run(self) -> str:
        """Return a name that sorts after each earlier run's, even if that ran by another machine's clock."""
        earlier = (int(file.name[:16], 16) + 1 for file in self.path.glob(f"{_RUN}.*"))
        return f"{max([time.time_ns(), *earlier]):016x}"

    def read(self, run: str = _RUN) -> Recording:
        """Read one run or else, for each function, the last run that has called it."""
        calls = [RecordedCall(str(file.absolute()), self._header(file)) for file in self._files(run, CALL)]
        latest = {call.header.function: _run_of(call) for call in calls}
        reached = (
            _parsed(line, Reached, file)
            for file in self._files(run, REACHED)
            for line in read_text(file, _LARGEST_TEXT).split("\n")[:-1]  # a full disk can cut the last line short
            if line.strip()
        )
        current = (call for call in calls if _run_of(call) == latest[call.header.function])
        return Recording(self.package, tuple(current), tuple(dict.fromkeys(reached)))

    def tidy(self, run: str) -> None:
        """Remove this run's unfinished files, and the earlier calls of each function that it has saved anew."""
        for draft in self._files(run, DRAFT):
            draft.unlink(missing_ok=True)
        saved = {call.header.function for call in self.read(run).calls if not call.header.not_saved}
        for file in self._files(_RUN, CALL):
            if file.name < run and self._header(file).function in saved:
                file.unlink(missing_ok=True)

    def _files(self, run: str, ending: str) -> list[Path]:
        return sorted(self.path.glob(f"{run}*{ending}"))

    def _header(self, file: Path) -> Header:
        try:
            with zipfile.ZipFile(file) as archive:
                if any(member.compress_type != zipfile.ZIP_STORED for member in archive.infolist()):
                    raise zipfile.BadZipFile("it is compressed")
                if member := archive.testzip():
                    raise zipfile.BadZipFile(f"the checksum of {member} is wrong")
                require_within(archive.getinfo(HEADER).file_size, f"`{file}`", _LARGEST_TEXT)
                header = _parsed(archive.read(HEADER), Header, file)
        except (OSError, KeyError, EOFError, RuntimeError, zipfile.BadZipFile) as error:
            raise UsageError(_damaged(file, error)) from None
        modules = (
            header.modules if header.function.startswith(OPS) else (header.function.partition(":")[0], *header.modules)
        )
        if not all(belongs_to(self.package, module) for module in modules):
            raise UsageError(f"`{file}` is a call of `{header.function}`, which is not part of `{self.package}`.")
        if header.autocast not in (None, "bfloat16", "float16", "float32"):
            raise UsageError(_damaged(file, f"autocast has no dtype `{header.autocast}`"))
        return header


def _run_of(call: RecordedCall) -> str:
    return os.path.basename(call.path).partition(".")[0]


def _parsed(text: str | bytes, kind: type[T], file: Path) -> T:
    try:
        return msgspec.json.decode(text, type=kind)
    except (msgspec.DecodeError, RecursionError) as error:
        raise UsageError(_damaged(file, error)) from None


def _damaged(file: Path, cause: object) -> str:
    return f"`{file}` is damaged or cut short: {cause}. Delete it, or record the calls again in a new folder."
