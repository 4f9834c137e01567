"""Imports the target that a reference names."""

import codecs
import contextlib
import importlib
import importlib.machinery
import importlib.util
import inspect
import linecache
import os
import pkgutil
import re
import sys
import tokenize
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from ..model.errors import UsageError, advice, nearest
from ..model.events import Imported
from ..model.request import FromRecording
from ..model.targets import SURVEY_ADVICE, Reference
from ..probes.survey.names import find_function

_CONVENTIONS = ("example_calls", "example_inputs", "get_inputs", "get_init_inputs")
_RENAMED = "_target_"


class UserCodeError(Exception):
    """The user's own code raised while it was being loaded."""

    def __init__(self, original: BaseException) -> None:
        self.original = original


@contextlib.contextmanager
def users_code() -> Iterator[None]:
    try:
        yield
    except UsageError:
        raise
    except BaseException as error:  # the user's code may raise anything, or call `sys.exit`
        raise UserCodeError(error) from None


@dataclass(frozen=True)
class Loaded:
    module: ModuleType
    name: str
    target: Callable[..., Any]
    instance: object = None
    """This object was built for a class or one of its methods."""
    built_with: str = ""
    """This is the source code of the arguments that the instance was built from."""


def load_target(reference: Reference, start: str) -> Loaded:
    module = load_module(reference, start)
    owner, target = look_up(module, reference)
    instance, source = None, ""
    method = reference.attribute.rpartition(".")[2]
    if isinstance(owner, type) and inspect.isfunction(inspect.getattr_static(owner, method, None)):
        instance, source = _instantiate(owner, module)
        target = getattr(instance, method)
    elif isinstance(target, type):
        # An autograd.Function is called through `apply`, never through an instance.
        is_function = any(base.__module__ == "torch.autograd.function" for base in target.__mro__)
        instance, source = (target.apply, "") if is_function else _instantiate(target, module)  # type: ignore[attr-defined]
        target = instance
    if not callable(target):
        raise UsageError(f"`{reference.attribute}` cannot be called: it is of type {type(target).__name__}.")
    return Loaded(module, reference.attribute, target, instance, source)


def load_package(recording: FromRecording, start: str) -> ModuleType:
    for folder in reversed(recording.search_path):
        _make_importable(folder)
    return load_module(Reference(recording.package, ""), recording.search_path[0] if recording.search_path else start)


def load_recorded(recording: FromRecording, start: str) -> Loaded:
    """Load the function of the recorded calls. A method stays unbound, since each call has its own instance."""
    modules = [load_package(recording, start)]
    with users_code():
        modules += map(importlib.import_module, recording.modules)
    try:
        target = find_function(recording.package, recording.function)
    except LookupError as error:
        raise UsageError(f"the recorded calls do not fit the package: {error}. Record them again.") from None
    home, _, name = recording.function.partition(":")
    if isinstance(target, type):
        return Loaded(sys.modules[home], name, target.apply, target.apply)  # type: ignore[attr-defined]
    return Loaded(modules[-1], f"torch.{name}", target) if home == "torch" else Loaded(sys.modules[home], name, target)


def load_module(reference: Reference, start: str) -> ModuleType:
    _make_importable(start)
    sys.argv[:] = [reference.container]  # an argument parser at import must not see ours
    if reference.is_file:
        return _import_file(Path(reference.container), Path(start))
    with users_code():
        try:
            return importlib.import_module(reference.container)
        except ModuleNotFoundError as error:
            if error.name and f"{reference.container}.".startswith(f"{error.name}."):
                raise UsageError(_no_such_module(error.name, reference)) from None
            raise


def how_imported(loaded: Loaded, folders: Iterable[object]) -> Imported:
    module, instance = loaded.module, loaded.instance
    file = module.__file__ if module.__name__.rpartition(".")[2].startswith(_RENAMED) else None
    paths = tuple(dict.fromkeys(os.path.abspath(folder) for folder in folders if isinstance(folder, str)))
    is_module = hasattr(loaded.target if instance is None else instance, "named_parameters")
    if instance is None or inspect.ismethod(instance):
        return Imported(module.__name__, file, paths, loaded.name, None, is_module, "apply" if instance else None)
    owner, _, method = (loaded.name, "", "") if instance is loaded.target else loaded.name.rpartition(".")
    return Imported(module.__name__, file, paths, owner, loaded.built_with, is_module, method or None)


def look_up(module: ModuleType, reference: Reference) -> tuple[object, Any]:
    """Return the named object, and the object that it is an attribute of."""
    where = os.path.basename(reference.container)
    if not reference.attribute:
        survey = "" if reference.is_file else SURVEY_ADVICE.format(where)
        sentences = f"name a function after a colon, as in `{where}:NAME`.", advice("", _callables(module)), survey
        raise UsageError(" ".join(filter(None, sentences)))
    owner: object = None
    value: Any = module
    for part in reference.attribute.split("."):
        with users_code():
            if not hasattr(value, part):
                raise UsageError(f"`{where}` has no `{part}`. {advice(part, _callables(value))}".strip())
            owner, value, where = value, getattr(value, part), part
    return owner, value


def _callables(holder: object) -> list[str]:
    """Return the names to suggest: a module's own functions and objects, not those that it imported."""
    names = [name for name in dir(holder) if not name.startswith("__") and name not in _CONVENTIONS]
    values = {name: inspect.getattr_static(holder, name, None) for name in names}
    names = [name for name, value in values.items() if callable(value) or isinstance(value, classmethod)]
    if not isinstance(holder, ModuleType):
        return names
    imported = {
        name
        for name in names
        if (inspect.isroutine(values[name]) or inspect.isclass(values[name]))
        and not str(getattr(values[name], "__module__", "")).startswith(holder.__name__)
    }
    return [name for name in names if name not in imported] or names


def _instantiate(kind: type, module: ModuleType) -> tuple[Any, str]:
    source = "*module.get_init_inputs()" if hasattr(module, "get_init_inputs") else ""
    with users_code():
        arguments = module.get_init_inputs() if source else []
    if not isinstance(arguments, list | tuple):
        raise UsageError(f"get_init_inputs() must return a list of arguments, not {type(arguments).__name__}.")
    args, kwargs = list(arguments), {}
    if len(args) == 2 and isinstance(args[0], list | tuple) and isinstance(args[1], dict):
        args, kwargs = list(args[0]), args[1]  # KernelBook's `[args, kwargs]`
        source = "*module.get_init_inputs()[0], **module.get_init_inputs()[1]"
    try:
        inspect.signature(kind).bind(*args, **kwargs)
    except TypeError as error:
        raise UsageError(
            f"cannot build a `{kind.__name__}`: {error}. Define get_init_inputs() beside it to return "
            "its arguments as a list, or name an instance as the target."
        ) from None
    except ValueError:
        pass  # a native class has no signature to test
    with users_code():
        return kind(*args, **kwargs), source


def _import_file(path: Path, start: Path) -> ModuleType:
    source, root = _source_bytes(path), path.parent
    while (root / "__init__.py").is_file() and root != root.parent:
        root = root.parent
    if root == path.parent and start in path.parents and re.search(rb"(?m)^\s*from \.", source):
        root = start  # a namespace package
    # Last, so that a module of the package cannot shadow a top-level one of the same name.
    if str(path.parent) not in sys.path and root != path.parent:
        sys.path.append(str(path.parent))
    _make_importable(str(root))

    parts = path.relative_to(root).with_suffix("").parts
    name = ".".join(parts[:-1] if parts[-1] == "__init__" else parts)
    with users_code():
        if path.suffix == ".py" and "." not in path.stem and _would_import(name, root):
            return importlib.import_module(name)
        # Its name is taken, as `token.py`'s is, or it is not a file that `import` could load.
        package = name.rpartition(".")[0] if "." not in path.stem else ""
        name = ".".join(filter(None, (package, _RENAMED + re.sub(r"\W", "_", path.stem))))
        loader = importlib.machinery.SourceFileLoader(name, str(path))
        spec = importlib.util.spec_from_file_location(name, path, loader=loader)
        assert spec
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        loader.exec_module(module)
        return module


def _source_bytes(path: Path) -> bytes:
    try:
        source = path.read_bytes()
    except OSError as error:
        raise UsageError(f"cannot read `{path.name}`: {error.strerror}.") from None
    if source.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise UsageError(f"`{path.name}` is UTF-16, which neither Python nor torch can read. Save it as UTF-8.")
    return source


def _would_import(name: str, root: Path) -> bool:
    top = name.partition(".")[0]
    try:
        spec = importlib.util.find_spec(top)
    except ValueError:  # `__main__`
        return False
    places = [spec.origin, *(spec.submodule_search_locations or ())] if spec else []
    return str(root / (top if name != top or (root / top / "__init__.py").is_file() else f"{top}.py")) in places


def _make_importable(folder: str) -> None:
    if folder in sys.path:
        sys.path.remove(folder)
    sys.path.insert(0, folder)
    importlib.invalidate_caches()


def _no_such_module(missing: str, reference: Reference) -> str:
    package, _, name = missing.rpartition(".")
    search_path = getattr(sys.modules.get(package), "__path__", []) if package else None
    match = nearest(name, (module.name for module in pkgutil.iter_modules(search_path)))
    message = f"there is no module `{missing}` for {sys.executable}."
    if package and not search_path and not reference.attribute:
        return f"{message} Did you mean `{package}:{reference.container.removeprefix(package + '.')}`?"
    return f"{message} Did you mean `{package + '.' if package else ''}{match}`?" if match else message


def substitute(copies: Mapping[str, str]) -> None:
    """Make imports load the edited copies. Each keeps its original's path, so that files beside it are found."""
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
