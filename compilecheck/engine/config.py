"""`[tool.compilecheck]` in pyproject.toml. What is given on a command line comes first."""

import os
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from ..model.errors import UsageError, choose
from ..model.files import read_text
from ..model.request import BACKENDS, DEFAULT_TIMEOUT, FORMATS, MODES, Limits
from ..model.specs import parse_device, parse_specs
from .policy import Policy

LARGEST_PYPROJECT = 4 * 2**20
_PROJECT_MARKS = ("pyproject.toml", "setup.py", "setup.cfg", "pytest.ini", "tox.ini", ".git")
T = TypeVar("T")


@dataclass(frozen=True)
class Target:
    target: str
    input: tuple[str, ...] = ()
    inputs: str | None = None


@dataclass(frozen=True)
class Config:
    folder: Path
    targets: tuple[Target, ...] = ()
    backends: tuple[str, ...] = BACKENDS
    device: str | None = None
    dynamic: bool | None = None
    mode: str | None = None
    quick: bool = False
    grad: bool = True
    python: str | None = None
    timeout: float = DEFAULT_TIMEOUT
    max_memory: str | None = None
    fail_on: str = "error"
    ignore: tuple[str, ...] = ()
    baseline: Path | None = None
    format: str = "text"
    output: Path | None = None

    def policy(self, fail_on: str | None = None, ignore: Iterable[str] | None = None) -> Policy:
        return Policy.validated(self.fail_on if fail_on is None else fail_on, (*self.ignore, *(ignore or ())))

    def limits(self, timeout: float | None, max_memory: str | None) -> Limits:
        seconds = self.timeout if timeout is None else timeout
        return Limits.validated(seconds, self.max_memory if max_memory is None else max_memory)


def project_folder(start: Path) -> Path:
    folders = (folder for folder in (start, *start.parents) if any((folder / mark).exists() for mark in _PROJECT_MARKS))
    return next(folders, start)


def load_config(start: Path) -> Config:
    """From the nearest pyproject.toml that has our table, within the repository."""
    for folder in (start, *start.parents):
        path = folder / "pyproject.toml"
        text = read_text(path, LARGEST_PYPROJECT) if path.is_file() else ""
        try:
            # Another tool's mistake, in a file that does not speak to us, is none of our business.
            if "compilecheck" in text.lower() and (table := _our_table(text)) is not None:
                return Config(folder, **_fields(table, _readers(folder)))
        except UsageError as error:
            raise UsageError(f"{os.path.relpath(path)}: {error}") from None
        if (folder / ".git").exists():
            break
    return Config(start)


def _our_table(text: str) -> object:
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib

    try:
        table: Any = tomllib.loads(text)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise UsageError(f"this is not valid TOML: {error}.") from None
    for name in ("tool", "compilecheck"):
        parts = [part for key, part in table.items() if key.lower() == name] if isinstance(table, dict) else []
        table = parts[0] if parts else None
    return table


def _fields(table: object, readers: dict[str, Callable[[Any], object]]) -> dict[str, Any]:
    if not isinstance(table, dict):
        raise UsageError(f"expected a table of settings, and found {table!r}.")
    fields = {}
    for spelling, value in table.items():
        key = choose("key", spelling.lower().replace("_", "-"), readers)
        if (field := key.replace("-", "_")) in fields:
            raise UsageError(f"`{key}` is given twice.")
        try:
            fields[field] = readers[key](value)
        except UsageError as error:
            raise UsageError(f"in `{spelling}`: {error}") from None
    return fields


def _readers(folder: Path) -> dict[str, Callable[[Any], object]]:
    def path(value: object) -> Path:
        return folder / os.path.expanduser(_text(value))

    def interpreter(value: object) -> str:
        """A bare name, such as `python3.12`, is looked up on PATH."""
        return str(path(value)) if os.path.dirname(_text(value)) or path(value).exists() else _text(value)

    return {
        "targets": lambda value: tuple(map(_target, _list(value))),
        "backends": lambda value: tuple(choose("backend", name, BACKENDS) for name in _names(value)),
        "device": lambda value: parse_device(_text(value)),
        "dynamic": lambda value: _of_type(value, (bool,), "true or false"),
        "mode": lambda value: choose("mode", _text(value).lower(), MODES),
        "quick": lambda value: _of_type(value, (bool,), "true or false"),
        "grad": lambda value: _of_type(value, (bool,), "true or false"),
        "python": interpreter,
        "timeout": lambda value: Limits.validated(_of_type(value, (int, float), "a number"), None).seconds,
        "max-memory": lambda value: _accepted(_text(value), lambda size: Limits.validated(DEFAULT_TIMEOUT, size)),
        "fail-on": lambda value: Policy.validated(_text(value).lower(), ()).fail_on.value,
        "ignore": lambda value: tuple(Policy.validated("error", _names(value)).ignored),
        "baseline": path,
        "format": lambda value: choose("format", _text(value).lower(), FORMATS),
        "output": path,
    }


def _target(value: object) -> Target:
    if not isinstance(value, dict):
        return Target(_text(value))
    readers: dict[str, Callable[[Any], object]] = {
        "target": _text,
        "input": lambda specs: _accepted(tuple(map(_text, _list(specs))), parse_specs),
        "inputs": _text,
    }
    fields = _fields(value, readers)
    if "target" not in fields:
        raise UsageError('a table needs a `target`, as in { target = "ops.py:fn", input = ["f32[4,8]"] }.')
    return Target(**fields)


def _accepted(value: T, parse: Callable[[T], object]) -> T:
    parse(value)
    return value


def _of_type(value: Any, kinds: tuple[type, ...], wanted: str) -> Any:
    if type(value) not in kinds:
        raise UsageError(f"expected {wanted}, and found {value!r}.")
    return value


def _text(value: object) -> str:
    if "\0" in (text := str(_of_type(value, (str,), "text in quotes"))):
        raise UsageError(f"{text!r} holds a null character.")
    return text


def _list(value: object) -> list[object]:
    return value if isinstance(value, list) else [value]


def _names(value: object) -> list[str]:
    return [_text(name).lower() for name in _list(value)]
