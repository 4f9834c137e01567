from ...model.breaks import Action
from ..rule import Family, Rule, Strategy
from .kind import BreakKind
from .site import Site

RULE = Rule(
    id="file-io",
    family=Family.BREAKS,
    strategies=(Strategy.HOIST, Strategy.WRAP),
    summary="The traced code touches the file system, or imports a module by name.",
    why="""
        Tuning tables, kernel caches and plug-ins are often loaded on first use. A graph cannot read a
        file, and Dynamo cannot know when its contents change.
    """,
    remedy="Load the file or the module once, at import or in `__init__`.",
    bad="""
        import os

        def fn(x):
            rows = 4 if os.path.isfile("tuned.json") else 1
            return x.reshape(rows, -1).sum(1)
    """,
    good="""
        import os

        ROWS = 4 if os.path.isfile("tuned.json") else 1

        def fn(x):
            return x.reshape(ROWS, -1).sum(1)
    """,
)

_IMPORTS = (
    "importlib",
    "_frozen_importlib",
    "_frozen_importlib_external",
    "_imp",
    "builtins.__import__",
    "pkgutil",
    "runpy",
)
_SYSTEM_CALLS = (
    "access chdir chmod close fdopen fstat fsync getcwd link listdir lseek lstat makedirs mkdir open read readlink "
    "remove rename replace rmdir scandir stat symlink unlink utime walk write DirEntry"
)
_FILES = (
    "_io", "io", "builtins.open", "pathlib", "os.path", "tempfile", "shutil", "glob", "json.load", "json.dump",
    "_pickle.load", "_pickle.dump", "gzip", "zipfile", "tarfile", "shelve", "sqlite3", "_sqlite3", "configparser",
    "torch.serialization", "numpy.load", "numpy.save", "numpy.loadtxt", "numpy.fromfile",
    *(f"os.{name}" for name in _SYSTEM_CALLS.split()),
)  # fmt: skip


def _is_import_statement(site: Site) -> bool:
    return site.found.operation.action is Action.IMPORT


def _describe(site: Site) -> str:
    imports = _is_import_statement(site) or any(name.startswith(_IMPORTS) for name in site.names_called)
    return "looks for or imports a module" if imports else "uses the file system"


KIND = BreakKind(
    RULE,
    describe=_describe,
    calls=(*_FILES, *_IMPORTS),
    handles=("_io",),
    matches=_is_import_statement,
)
