"""Parses references to code: `package.module:fn` and `path/file.py:Class.method`."""

import importlib.util
import os
import sys
from dataclasses import dataclass

from .errors import UsageError, nearest

_FORMS = "Write `path/file.py:function` or `package.module:function`."
SURVEY_ADVICE = "To check every kernel of a package, run `compilecheck survey {} -- pytest`."


@dataclass(frozen=True)
class Reference:
    container: str
    """This is a module's dotted name, or a file's path."""
    attribute: str
    """This is empty when the user named none; whoever imports the module can then list what there is."""

    @property
    def is_file(self) -> bool:
        return self.container.lower().endswith(".py") or "/" in self.container or os.sep in self.container


def parse_reference(text: str, start: str) -> Reference:
    """Read a reference, with a file's path made absolute from the folder `start`."""
    container, colon, attribute = text.strip().rpartition(":")
    if not colon or attribute.lower().endswith(".py"):
        container, attribute = text.strip(), ""
    # pytest's `file.py::name` and a trailing `()` are common slips with only one meaning.
    reference = Reference(container.removesuffix(":"), attribute.removesuffix("()"))
    if reference.attribute and not _is_dotted_name(reference.attribute):
        raise UsageError(f"`{reference.attribute}` in `{text}` is not a Python name. {_FORMS}")
    if reference.is_file:
        return Reference(existing_file(reference.container, start, suffix=".py"), reference.attribute)
    if not _is_dotted_name(reference.container):
        raise UsageError(f"`{text}` is not a target. {_FORMS} {SURVEY_ADVICE.format('PACKAGE')}")
    return reference


def names_saved_inputs(text: str) -> bool:
    """Return whether the value of `--inputs` is a file from `torch.save` rather than a reference to code."""
    return text.lower().endswith((".pt", ".pth"))


def existing_file(path: str, start: str, *, suffix: str) -> str:
    absolute = os.path.normpath(os.path.join(start, os.path.expanduser(path)))
    if os.path.isfile(absolute):
        return absolute
    if os.path.isdir(absolute):
        advice = f" {SURVEY_ADVICE.format('PACKAGE')}" * (suffix == ".py")
        raise UsageError(f"`{path}` is a folder, not a {suffix} file.{advice}")
    match = _nearest_path(path, start, suffix)
    raise UsageError(f"there is no file `{path}`." + (f" Did you mean `{match}`?" if match else ""))


def _nearest_path(path: str, start: str, suffix: str) -> str | None:
    """Correct each part of the path against what its folder really holds."""
    parts = path.split(os.sep)
    fixed = os.sep if os.path.isabs(path) else ""
    for position, part in enumerate(parts, 1):
        folder = os.path.join(start, fixed)
        if not os.path.exists(os.path.join(folder, part)):
            try:
                names = os.listdir(folder)
            except (OSError, ValueError):
                return None
            if position == len(parts):
                stems = {name.removesuffix(suffix): name for name in names if name.endswith(suffix)}
            else:
                stems = {name: name for name in names}
            match = nearest(part.removesuffix(suffix), stems)
            if match is None:
                return None
            part = stems[match]
        fixed = os.path.join(fixed, part)
    return fixed


def _is_dotted_name(text: str) -> bool:
    return all(part.isidentifier() for part in text.split("."))


def package_name(name: str) -> str:
    """Return the name if a package that can be adapted could have it."""
    if name.partition(".")[0] in ("torch", "compilecheck"):
        raise UsageError(f"`{name}` cannot be adapted. Give the package that has the kernels.")
    if not all(part.isidentifier() for part in name.split(".")):
        raise UsageError(no_such_package(name))
    return name


def is_importable(package: str) -> bool:
    try:
        return package in sys.modules or importlib.util.find_spec(package) is not None
    except ModuleNotFoundError:  # the package above it is missing
        return False


def importable_package(name: str) -> str:
    if not is_importable(package_name(name)):
        raise UsageError(no_such_package(name))
    return name


def no_such_package(name: str) -> str:
    return f"cannot adapt `{name}`: there is no such package. Give the name that you import it by."
