"""Finds the compilers and the CUDA and ROCm toolchains, as torch and triton look for them."""

import functools
import glob
import os
import re
import shlex
import shutil
from collections.abc import Iterator, Sequence

from ..model.env_checks import Gpu, Vendor
from .builds import series
from .facts import Assembler, Package, Tool, Tools, Torch
from .interpreter import Interpreter
from .programs import ask, find_library
from .torch_build import imports_setuptools

_DEFAULT_CXX = {"Darwin": "clang++", "Windows": "cl"}
_DEFAULT_CUDA_HOME = "/usr/local/cuda"
_DEFAULT_ROCM_HOME = "/opt/rocm"
_LAST_TRITON_TO_RUN_LLD = (3, 4)


def find_tools(interpreter: Interpreter, torch: Torch, triton: Package | None, gpus: Sequence[Gpu]) -> Tools:
    is_windows = interpreter.system == "Windows"
    triton = triton if triton and triton.is_whole else None
    builds_launchers = bool(triton and torch.is_for_gpu and not is_windows)  # triton-windows brings its own compiler
    for_nvidia, for_amd = torch.vendor is Vendor.CUDA, torch.vendor is Vendor.ROCM
    cxx = _program(interpreter, [_DEFAULT_CXX.get(interpreter.system, "g++")], "CXX")
    return Tools(
        cxx=cxx,
        cc=_program(interpreter, ["gcc", "clang"], "CC") if builds_launchers else None,
        spare_cxx=None if cxx.works else _working(_program(interpreter, ["g++", "clang++", "c++"])),
        python_headers=_python_headers(interpreter),
        ninja=_program(interpreter, ["ninja"]),
        setuptools=_setuptools(interpreter),
        nvcc=find_nvcc() if for_nvidia else None,
        spare_cuda_home=find_home(torch.toolkit) if for_nvidia and torch.toolkit else None,
        libcuda=find_driver() if for_nvidia and builds_launchers and gpus else None,
        assemblers=tuple(assemblers(triton, gpus)) if triton and for_nvidia else (),
        lld=find_linker(interpreter, triton if for_amd else None),
        hip_runtime=find_runtime(interpreter) if for_amd or interpreter.modules["flydsl"] else None,
    )


def _program(interpreter: Interpreter, names: Sequence[str], variable: str | None = None) -> Tool:
    arguments: list[str] = []
    sought = f"{' or '.join(names)} on PATH"
    if variable and (value := os.environ.get(variable)) is not None:
        sought = f"`{value}`, which {variable} names"
        name, *arguments = _words(value, interpreter)
        names = [name]
    else:
        variable = None
    path = next(filter(None, map(interpreter.which, names)), None)
    if path is None:
        return Tool(sought, variable=variable)
    answer = ask([path, *arguments, "/help" if os.path.basename(path).lower() == "cl.exe" else "--version"])
    version = re.search(r"\d+\.\d+(\.\d+)?(?![\w.-]*\))", answer.text.partition("\n")[0])
    return Tool(sought, path, version[0] if version else None, answer.trouble, variable)


def _words(command: str, interpreter: Interpreter) -> list[str]:
    """Split a command such as `ccache g++` into words, unless all of it names one file."""
    try:
        return [command] if interpreter.which(command) else shlex.split(command) or [command]
    except ValueError:
        return [command]


def _working(tool: Tool) -> str | None:
    return tool.path if tool.works else None


def _python_headers(interpreter: Interpreter) -> Tool:
    folders = [interpreter.include]
    for variable in ("CPATH", "C_INCLUDE_PATH", "CPLUS_INCLUDE_PATH"):
        folders += filter(None, os.environ.get(variable, "").split(os.pathsep))
    paths = [os.path.join(folder, "Python.h") for folder in folders]
    return Tool(paths[0], next(filter(os.path.isfile, paths), None))


def _setuptools(interpreter: Interpreter) -> Tool | None:
    torch = interpreter.modules["torch"]
    if not (torch and imports_setuptools(torch)):
        return None
    return Tool("the module setuptools, which torch/utils/cpp_extension.py imports", interpreter.modules["setuptools"])


def find_nvcc() -> Tool:
    """Find nvcc, searching in the same order as `torch.utils.cpp_extension`."""
    variable = next((name for name in ("CUDA_HOME", "CUDA_PATH") if os.environ.get(name)), None)
    if variable:
        folder = os.path.join(os.environ[variable], "bin")
        sought, path = f"nvcc in {folder}, where {variable} points", shutil.which("nvcc", path=folder)
    else:
        sought = f"nvcc on PATH or in {_DEFAULT_CUDA_HOME}"
        path = shutil.which("nvcc") or shutil.which("nvcc", path=f"{_DEFAULT_CUDA_HOME}/bin")
    if path is None:
        return Tool(sought, variable=variable)
    answer = ask([path, "--version"])
    release = re.search(r"release (\d+\.\d+)", answer.text)
    return Tool(sought, path, release[1] if release else None, answer.trouble, variable)


def find_home(release: str) -> str | None:
    compilers = glob.glob(f"{_DEFAULT_CUDA_HOME}-{glob.escape(release.partition('.')[0])}*/bin/nvcc")
    return max(compilers).removesuffix("/bin/nvcc") if compilers else None


def find_driver() -> Tool:
    if folder := os.environ.get("TRITON_LIBCUDA_PATH"):  # triton takes it on trust
        return Tool(folder, folder, variable="TRITON_LIBCUDA_PATH")
    return Tool("libcuda.so.1 in the linker's cache or LD_LIBRARY_PATH", find_library("libcuda.so.1"))


def assemblers(triton: Package, gpus: Sequence[Gpu]) -> Iterator[Assembler]:
    bundled = os.path.join(triton.path, "backends", "nvidia", "bin")
    for gpu in gpus:
        if gpu.capability is None:
            continue
        name = "ptxas"
        # Some releases bring a second ptxas for newer GPUs, and from 3.9 it serves Hopper too.
        newer_from = 90 if triton.version and series(triton.version) >= (3, 9) else 100
        if gpu.capability >= newer_from and shutil.which("ptxas-blackwell", path=bundled):
            name = "ptxas-blackwell"
        variable = f"TRITON_{name.upper()}_PATH"
        if triton.version is None or series(triton.version) >= (3, 6):  # 3.3 keeps the hyphen
            variable = variable.replace("-", "_")
        path = shutil.which(os.environ.get(variable, "")) or shutil.which(name, path=bundled)
        if path is None or not _architectures(path):
            continue
        if gpu.capability in _architectures(path):
            yield Assembler(gpu, path, variable, knows_gpu=True)
        else:
            others = filter(None, (shutil.which("ptxas"), *sorted(glob.glob(f"{_DEFAULT_CUDA_HOME}*/bin/ptxas"))))
            alternative = next((other for other in others if gpu.capability in _architectures(other)), None)
            yield Assembler(gpu, path, variable, knows_gpu=False, alternative=alternative)


@functools.cache
def _architectures(ptxas: str) -> frozenset[int]:
    return frozenset(map(int, re.findall(r"'sm_(\d+)", ask([ptxas, "--help"]).text)))


def find_linker(interpreter: Interpreter, triton: Package | None) -> Tool | None:
    """Return the ld.lld that FlyDSL or triton would run, preferring a missing one, or `None` if neither runs it."""
    searches = []
    if interpreter.modules["flydsl"]:
        searches.append(_first_file("ROCM_PATH", f"{_home()}/llvm/bin/ld.lld"))
    if triton and triton.version and series(triton.version) <= _LAST_TRITON_TO_RUN_LLD:
        places = (f"{triton.path}/backends/amd/llvm/bin", f"{_DEFAULT_ROCM_HOME}/llvm/bin", "/usr/bin")
        chosen = os.environ.get("TRITON_HIP_LLD_PATH")
        searches.append(_first_file("TRITON_HIP_LLD_PATH", chosen, *(f"{place}/ld.lld" for place in places)))
    return min(searches, key=lambda tool: tool.works, default=None)


def find_runtime(interpreter: Interpreter) -> Tool:
    if chosen := os.environ.get("TRITON_LIBHIP_PATH"):
        return _first_file("TRITON_LIBHIP_PATH", chosen)
    homes = [interpreter.modules["torch"], os.environ.get("HIP_PATH"), _home(), _DEFAULT_ROCM_HOME]
    homes += (os.path.join(site, "_rocm_sdk_core") for site in interpreter.sites)
    folders = [os.path.join(home, "lib") for home in homes if home]
    sought = f"libamdhip64.so in torch/lib, {_home()}/lib, LD_LIBRARY_PATH or the linker's cache"
    return Tool(sought, find_library("libamdhip64.so", folders), variable="ROCM_PATH")


def _home() -> str:
    return next(filter(None, map(os.environ.get, ("ROCM_PATH", "ROCM_ROOT", "ROCM_HOME"))), _DEFAULT_ROCM_HOME)


def _first_file(variable: str, *candidates: str | None) -> Tool:
    paths = list(filter(None, candidates))
    return Tool(" or ".join(paths), next(filter(os.path.isfile, paths), None), variable=variable)
