"""Reads `[tool.compilecheck]` from pyproject.toml. Options on the command line take precedence."""

import dataclasses
import os
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..model.errors import UsageError, choose
from ..model.files import read_text
from ..model.request import BACKENDS, DEFAULT_TIMEOUT, FORMATS, MODES, Limits, parse_size
from ..model.specs import parse_device, parse_specs
from ..model.targets import package_name
from .policy import Policy

LARGEST_PYPROJECT = 4 * 2**20
_PROJECT_MARKS = ("pyproject.toml", "setup.py", "setup.cfg", "pytest.ini", "tox.ini", ".git")
_NAMES = ("backends", "mode", "fail-on", "ignore", "format", "device")
_CHECKS: dict[str, Callable[[Any], object]] = {
    "targets": lambda targets: [parse_specs(target.input) for target in targets],
    "backends": lambda names: [choose("backend", name, BACKENDS) for name in names],
    "device": parse_device,
    "adapt": lambda names: list(map(package_name, names)),
    "mode": lambda name: choose("mode", name, MODES),
    "timeout": lambda seconds: Limits.validated(seconds, None),
    "max_memory": parse_size,
    "fail_on": lambda name: Policy.validated(name, ()),
    "select": lambda rules: Policy.validated("error", (), rules),
    "ignore": lambda rules: Policy.validated("error", rules),
    "format": lambda name: choose("format", name, FORMATS),
}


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
    adapt: tuple[str, ...] = ()
    python: str | None = None
    timeout: float = DEFAULT_TIMEOUT
    max_memory: str | None = None
    fail_on: str = "error"
    select: tuple[str, ...] = ()
    ignore: tuple[str, ...] = ()
    baseline: Path | None = None
    format: str = "text"
    output: Path | None = None

    def policy(
        self, fail_on: str | None = None, ignore: Iterable[str] | None = None, select: Sequence[str] | None = None
    ) -> Policy:
        """Return the policy. As in Ruff, a `select` that is given replaces both lists of the settings."""
        fail_on = self.fail_on if fail_on is None else fail_on
        if select:
            return Policy.validated(fail_on, ignore or (), select)
        settled = Policy.validated(fail_on, self.ignore, self.select)
        return Policy.validated(fail_on, (*settled.ignored, *(ignore or ())))

    def packages_to_adapt(self, more: Iterable[str] | None = None) -> tuple[str, ...]:
        return tuple(dict.fromkeys(map(package_name, (*self.adapt, *(more or ())))))


def project_folder(start: Path) -> Path:
    folders = (folder for folder in (start, *start.parents) if any((folder / mark).exists() for mark in _PROJECT_MARKS))
    return next(folders, start)


def load_config(start: Path) -> Config:
    """Load the settings from the nearest pyproject.toml in the repository that has our table."""
    for folder in (start, *start.parents):
        path = folder / "pyproject.toml"
        text = read_text(path, LARGEST_PYPROJECT) if path.is_file() else ""
        try:
            # Another tool's mistake, in a file that does not speak to us, is none of our business.
            if "compilecheck" in text.lower() and (table := _our_table(text)) is not None:
                return _config(folder, table)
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


def _config(folder: Path, table: object) -> Config:
    import msgspec  # most projects have no table, and `env --quick` would feel the import

    fields = _respelled(table, Config)
    targets = (target if isinstance(target, dict) else {"target": target} for target in fields.get("targets", ()))
    fields |= {"folder": ".", "targets": [_respelled(target, Target) for target in targets]}
    try:
        config = msgspec.convert(fields, Config, dec_hook=lambda _, text: folder / os.path.expanduser(text))
    except msgspec.ValidationError as error:
        raise UsageError(f"{error}.".replace("_", "-")) from None
    for key, check in _CHECKS.items():
        try:
            if (value := getattr(config, key)) is not None:
                check(value)
        except UsageError as error:
            raise UsageError(f"in `{key.replace('_', '-')}`: {error}") from None
    # A bare name, such as `python3.12`, is looked up on PATH.
    if config.python and (os.path.dirname(config.python) or (folder / config.python).exists()):
        return dataclasses.replace(config, python=str(folder / os.path.expanduser(config.python)))
    return config


def _respelled(table: object, kind: type[Config | Target]) -> dict[str, Any]:
    """Return the table under the fields' names. Letter case is ignored, and one item may stand for a list."""
    if not isinstance(table, dict):
        raise UsageError(f"expected a table of settings, and found {table!r}.")
    keys = {field.name.replace("_", "-"): field for field in dataclasses.fields(kind) if field.name != "folder"}
    fields = {}
    for spelling, value in table.items():
        field = keys[key := choose("key", spelling.lower().replace("_", "-"), keys)]
        if field.name in fields:
            raise UsageError(f"`{key}` is given twice.")
        if "\\x00" in repr(value):
            raise UsageError(f"`{key}` holds a null character.")
        items = [item.lower() if key in _NAMES and isinstance(item, str) else item for item in _listed(value)]
        is_list = isinstance(value, list) or isinstance(field.default, tuple)
        fields[field.name] = items if is_list else items[0]
    return fields


def _listed(value: object) -> list[object]:
    return value if isinstance(value, list) else [value]
