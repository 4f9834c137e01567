"""Builds `fast_call.cpp` against the installed torch, once for each environment."""

import contextlib
import hashlib
import importlib.machinery
import importlib.util
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path
from types import ModuleType

import torch

from ..version import release

_SOURCE = Path(__file__).with_name("fast_call.cpp")
_TORCH = Path(torch.__file__).parent
_MOST_SECONDS = 300


class Unavailable(Exception):
    """The native module cannot be used. The message says why, as the end of a sentence."""


def load() -> ModuleType:
    if sys.platform == "win32" or sysconfig.get_config_var("Py_GIL_DISABLED"):
        raise Unavailable("it does not support Windows or free-threaded Python")
    name = f"fast_call-{_identity()}.so"
    kept = _cache_folder()
    if kept:
        with contextlib.suppress(ImportError):  # not built yet, or damaged
            return _import(kept / name)
    for parent in dict.fromkeys((kept, None)):
        try:
            with tempfile.TemporaryDirectory(prefix="build-", dir=parent) as folder:
                module = _import(_build(Path(folder, name)))
                if parent:  # in one step, since other ranks may be building or loading it too
                    os.replace(Path(folder, name), parent / name)
                return module
        except (OSError, ImportError) as error:  # a folder that is full, read-only or mounted noexec
            failure = error
    raise Unavailable(f"it cannot be built or loaded: {failure}")


def _identity() -> str:
    """Return a key for this environment's build. A torch built from source can change without a new version."""
    libraries = sorted((path.name, path.stat().st_size) for path in (_TORCH / "lib").glob("libc10.*"))
    parts = (
        torch.__version__,
        torch.version.git_version,
        libraries,
        importlib.machinery.EXTENSION_SUFFIXES[0],
        _flags(),
    )
    return hashlib.sha256(repr(parts).encode() + _SOURCE.read_bytes()).hexdigest()[:16]


def _cache_folder() -> Path | None:
    base = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    folder = Path(os.environ.get("COMPILECHECK_CACHE_DIR") or os.path.join(base, "compilecheck")).absolute()
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError:
        return None
    return folder


def _flags() -> list[str]:
    standard = "c++17" if release(torch.__version__) < (2, 12) else "c++20"
    flags = [f"-std={standard}", "-O2", "-DNDEBUG", "-shared", "-fPIC", "-w", "-fno-access-control"]
    flags.append(f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}")
    return flags + ["-undefined", "dynamic_lookup"] * (sys.platform == "darwin")


def _build(target: Path) -> Path:
    compiler = shlex.split(os.environ.get("CXX", "")) or [*filter(shutil.which, ("g++", "c++", "clang++"))][:1]
    if not compiler or not shutil.which(compiler[0]):
        raise Unavailable(f"it needs a C++ compiler, and {compiler[0] if compiler else 'g++'} was not found")
    includes = [f"-I{folder}" for folder in (_TORCH / "include", *map(sysconfig.get_path, ("include", "platinclude")))]
    # conda-forge's torch keeps the headers of its dependencies beside Python's own folder of headers.
    includes += ["-idirafter", str(Path(sysconfig.get_path("include")).parent)]
    libraries = [f"-L{_TORCH / 'lib'}", "-lc10", "-ltorch_cpu"]
    command = [*compiler, *_flags(), *includes, str(_SOURCE), "-o", str(target), *libraries]
    try:
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace", timeout=_MOST_SECONDS
        )
    except subprocess.TimeoutExpired:
        raise Unavailable(f"{compiler[0]} did not finish in {_MOST_SECONDS} s") from None
    if done.returncode:
        lines = done.stderr.strip().splitlines() or [f"exit status {done.returncode}"]
        complaint = next((line for line in lines if "error" in line), lines[-1])
        raise Unavailable(f"{compiler[0]} could not build it: {complaint.rpartition('error: ')[2]}")
    with open(target, "rb") as file:
        os.fsync(file.fileno())  # loading a library that a crash left half written would kill the process
    return target


def _import(path: Path) -> ModuleType:
    loader = importlib.machinery.ExtensionFileLoader("fast_call", str(path))
    spec = importlib.machinery.ModuleSpec(f"{__package__}.native.fast_call", loader, origin=str(path))
    return importlib.util.module_from_spec(spec)
