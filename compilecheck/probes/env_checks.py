"""Runs the smallest real uses of the compiler, the GPU and the installed libraries."""

import ctypes
import importlib
import re
import time
import traceback
from collections.abc import Iterable

import torch

from .._torch.wrapping import fast_path
from ..model.env_checks import EnvCheck, Gpu, Step, Vendor
from ..model.events import Emit, EnvChecked, GpusFound
from ..model.mailbox import Mailbox

_LONGEST_ERROR = 2**17


def run(mailbox: Mailbox, emit: Emit) -> None:
    env_check, began, error = mailbox.job(EnvCheck), time.perf_counter(), None
    try:
        match env_check.step:
            case Step.FIND_GPUS:
                emit(GpusFound(find_gpus()))
            case Step.COMPILE:
                compile_for(env_check.subject)
            case Step.LAUNCH:
                launch_on(env_check.subject)
            case Step.IMPORT:
                import_all(env_check.modules)
            case Step.FAST_PATH:
                error = fast_path.obstacle()
            case Step.WARM_UP:
                warm_up_inductor()
    except BaseException:  # any failure, even a library that exits on import, is the check's result
        error = traceback.format_exc()[-_LONGEST_ERROR:]
    seconds = round(time.perf_counter() - began, 2)
    emit(EnvChecked(seconds, error))
    if env_check.binaries:  # afterwards, since loading one out of turn can abort the process
        emit(EnvChecked(seconds, error, unloadable(env_check.binaries)))


def find_gpus() -> tuple[Gpu, ...]:
    """Return the first GPU of each kind."""
    gpus: dict[str, Gpu] = {}
    for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0):
        name, (major, minor) = torch.cuda.get_device_name(index), torch.cuda.get_device_capability(index)
        vendor, capability = (Vendor.ROCM, None) if torch.version.hip else (Vendor.CUDA, 10 * major + minor)
        gpus.setdefault(name, Gpu(name, vendor, f"cuda:{index}", capability))
    for index in range(torch.xpu.device_count() if hasattr(torch, "xpu") and torch.xpu.is_available() else 0):
        name = torch.xpu.get_device_name(index)
        gpus.setdefault(name, Gpu(name, Vendor.XPU, f"xpu:{index}"))
    return tuple(gpus.values())


def shifted_sine(x: torch.Tensor) -> torch.Tensor:
    return x.sin() + 1


def warm_up_inductor() -> None:
    """Make inductor test the processor's vector extensions and precompile its C++ header. It caches both on disk."""
    torch.compile(shifted_sine, fullgraph=True)(torch.zeros(64))


def compile_for(device: str) -> None:
    x = torch.linspace(-1, 1, 64, device=device)
    # Trying each of the processor's vector extensions can take minutes, and torch does without those that fail.
    compiled = torch.compile(shifted_sine, fullgraph=True, options={"cpp.vec_isa_ok": False})
    torch.testing.assert_close(compiled(x), shifted_sine(x))


def launch_on(device: str) -> None:
    from .triton_kernel import double

    x = torch.linspace(-1, 1, 64, device=device)
    doubled = torch.zeros_like(x)
    with getattr(torch, x.device.type).device(x.device):
        double[(1,)](x, doubled, x.numel())
    torch.testing.assert_close(doubled, 2 * x)


def import_all(modules: Iterable[str]) -> None:
    for module in modules:
        importlib.import_module(module)


def unloadable(binaries: Iterable[str]) -> tuple[str, ...]:
    """Return why each binary fails to load. A package may load it only on first use, or hide the error."""
    complaints = []
    for path in _without_spares(list(binaries)):
        try:
            ctypes.CDLL(path)
        except OSError as error:
            complaints.append(str(error) if path in str(error) else f"{path}: {error}")
    return tuple(complaints)


def _without_spares(binaries: list[str]) -> list[str]:
    """Drop the binaries of a package that ships one per torch release, since it picks one itself or does without."""
    releases = {path: re.findall(r"(?:torch|pt)[-_]?2[._]?(\d+)", path.rpartition("-packages")[2]) for path in binaries}
    has_a_choice = len({found[-1] for found in releases.values() if found}) > 1
    return [path for path, found in releases.items() if not (found and has_a_choice)]
