"""Checks the cache folders that torch and triton build into."""

import getpass
import itertools
import json
import os
import re
import tempfile
from collections.abc import Iterator

from .facts import Cache

MOST_FILES = 20_000
_LARGEST_JSON = 2**22


def find_caches(*, has_triton: bool) -> Iterator[Cache]:
    home = os.path.expanduser("~")
    user_caches = os.environ.get("XDG_CACHE_HOME") or os.path.join(home, ".cache")
    defaults = [
        ("inductor", "TORCHINDUCTOR_CACHE_DIR", os.path.join(tempfile.gettempdir(), f"torchinductor_{_user()}")),
        ("triton", "TRITON_CACHE_DIR", os.path.join(os.environ.get("TRITON_HOME", home), ".triton", "cache")),
        ("extension", "TORCH_EXTENSIONS_DIR", os.path.join(user_caches, "torch_extensions")),
    ]
    for owner, variable, default in defaults:
        if owner == "triton" and not has_triton and variable not in os.environ:
            continue
        path = os.path.abspath(os.environ.get(variable, default))
        if trouble := why_unusable(path):
            yield Cache(owner, variable, path, trouble, usable_folder(f"{owner}-cache-{_user()}"))
        elif owner == "extension":  # ninja rebuilds what is damaged there
            yield Cache(owner, variable, path)
        else:
            files = list(itertools.islice(_files(path), MOST_FILES + 1))
            yield Cache(owner, variable, path, torn=tuple(filter(_is_torn, files)), read_whole=len(files) <= MOST_FILES)


def usable_folder(name: str = "") -> str | None:
    """Return a path where a folder of this name could be made, written and run from."""
    parents = (tempfile.gettempdir(), os.path.expanduser("~/.cache"), "/var/tmp", os.getcwd())
    return next((path for parent in parents if not why_unusable(path := os.path.join(parent, name))), None)


def why_unusable(path: str) -> str | None:
    existing = path
    while not os.path.lexists(existing) and existing != os.path.dirname(existing):
        existing = os.path.dirname(existing)
    try:
        # Permissions do not tell: root passes them, and a full or read-only disk ignores them.
        with tempfile.TemporaryFile(dir=existing, buffering=0) as file:
            file.write(b"\n")
    except OSError as error:
        verb = "written" if existing == path else f"made in {existing}"
        return f"cannot be {verb}: {error.strerror}"
    if hasattr(os, "ST_NOEXEC") and os.statvfs(existing).f_flag & os.ST_NOEXEC:
        return "is on a file system mounted noexec, so what is built there cannot be loaded"
    return None


def _user() -> str:
    try:
        return re.sub(r'[\\/:*?"<>|]', "_", getpass.getuser())
    except (KeyError, ImportError, OSError):
        return f"uid_{os.getuid()}" if hasattr(os, "getuid") else "unknown_user"


def _files(cache: str) -> Iterator[str]:
    for folder, subfolders, names in os.walk(cache):
        # What is in `tmp.*` is still being written, and the graph caches take a bad entry for a miss.
        subfolders[:] = [
            name for name in subfolders if not name.startswith(("tmp.", "fxgraph", "aotautograd", "locks"))
        ]
        yield from (os.path.join(folder, name) for name in sorted(names))


def _is_torn(path: str) -> bool:
    try:
        if path.endswith((".so", ".cubin", ".hsaco")):
            return os.path.getsize(path) == 0
        if _is_read_as_json(path) and os.path.getsize(path) < _LARGEST_JSON:
            with open(path, "rb") as file:
                json.load(file)
    except (ValueError, RecursionError):
        return True
    except OSError:  # another process has removed it
        pass
    return False


def _is_read_as_json(path: str) -> bool:
    """Return whether torch or triton reads this file as JSON. A cache folder may hold the user's `.json` files too."""
    folder, name = os.path.split(path)
    if name.endswith(".best_config"):
        return True
    is_tritons = name.startswith("__grp__") or name.endswith(".autotune.json")
    return name.endswith(".json") and (is_tritons or os.path.exists(os.path.join(folder, f"__grp__{name}")))
