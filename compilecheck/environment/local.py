"""Examines an environment on this machine, without changing it."""

import contextlib
import glob
import os
import platform
import shutil

from packaging.version import Version

from ..model.env_checks import Gpu, Vendor
from .caches import find_caches
from .distributions import Distribution, installed, read_text
from .facts import Environment, Host, Installer, Python, System, Tools
from .interpreter import Interpreter, interview
from .libraries import find_libraries
from .programs import ask
from .tools import find_tools
from .torch_build import distribution_of_torch, read_torch
from .triton_install import find_package, find_providers

_VISIBILITY = {
    Vendor.CUDA: ("CUDA_VISIBLE_DEVICES",),
    Vendor.ROCM: ("HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"),
}
_INTEL = "0x8086"


def examine(executable: str, *, with_libraries: bool = False, gpus: tuple[Gpu, ...] | None = None) -> Environment:
    interpreter = interview(executable)
    distributions = installed(interpreter.path)
    torch_distribution = distribution_of_torch(interpreter.modules["torch"], distributions)
    torch = read_torch(interpreter, torch_distribution)
    package = find_package(interpreter, distributions)
    if gpus is None:
        gpus = find_gpus(torch.vendor if torch else None)
    return Environment(
        host=_host(interpreter, torch_distribution),
        python=Python(Version(interpreter.version), interpreter.free_threaded),
        torch=torch,
        providers=tuple(find_providers(distributions, package)),
        lists_every_provider=True,
        package=package,
        gpus=gpus,
        tools=find_tools(interpreter, torch, package, gpus) if torch else Tools(),
        caches=tuple(find_caches(has_triton=package is not None)),
        libraries=tuple(find_libraries(distributions)) if with_libraries else (),
        is_local=True,
    )


def _host(interpreter: Interpreter, torch: Distribution | None) -> Host:
    is_conda = os.path.isdir(os.path.join(interpreter.prefix, "conda-meta"))
    made_by_uv = "\nuv = " in read_text(os.path.join(interpreter.prefix, "pyvenv.cfg"))
    installer = (torch and torch.installer) or (Installer.UV if made_by_uv else Installer.PIP)
    if installer is Installer.PIP and not interpreter.modules["pip"] and (made_by_uv or shutil.which("uv")):
        installer = Installer.UV
    distribution = None
    with contextlib.suppress(OSError):
        release = platform.freedesktop_os_release()
        distribution = f"{release['ID']} {release.get('ID_LIKE', '')}".strip()
    return Host(
        system=next((system for system in System if system.value == interpreter.system), None),
        distribution=distribution,
        installer=installer,
        executable=interpreter.executable,
        conda=next(filter(shutil.which, ("conda", "mamba", "micromamba")), "conda"),
        conda_prefix=interpreter.prefix if is_conda else None,
        is_root=hasattr(os, "geteuid") and os.geteuid() == 0,
        is_systems_python=interpreter.base_prefix == "/usr",
    )


def find_gpus(vendor: Vendor | None) -> tuple[Gpu, ...]:
    """Return one GPU of each kind that a torch built for this vendor could use."""
    if vendor is None or any(os.environ.get(name) in ("", "-1") for name in _VISIBILITY.get(vendor, ())):
        return ()
    if vendor is Vendor.CUDA:
        return _nvidia()
    if vendor is Vendor.ROCM and os.path.exists("/dev/kfd"):
        return (Gpu("an AMD GPU", vendor),)
    if vendor is Vendor.XPU and _INTEL in (
        read_text(path).strip() for path in glob.glob("/sys/class/drm/*/device/vendor")
    ):
        return (Gpu("an Intel GPU", vendor, "xpu"),)
    return ()


def _nvidia() -> tuple[Gpu, ...]:
    program = shutil.which("nvidia-smi")
    answer = ask([program, "--query-gpu=name,compute_cap", "--format=csv,noheader"]) if program else None
    if answer is None or answer.trouble:
        return (Gpu("an NVIDIA GPU", Vendor.CUDA),) if glob.glob("/dev/nvidia[0-9]*") else ()
    rows = dict(enumerate(answer.text.splitlines()))
    chosen = os.environ.get("CUDA_VISIBLE_DEVICES", "").replace(" ", "").split(",")
    if all(map(str.isdecimal, chosen)):
        rows = {index: row for index, row in rows.items() if str(index) in chosen}
    kinds = (row.rpartition(",") for row in dict.fromkeys(rows.values()))
    return tuple(Gpu(name.strip(), Vendor.CUDA, capability=_capability(number)) for name, _, number in kinds if name)


def _capability(text: str) -> int | None:
    digits = text.strip().replace(".", "")
    return int(digits) if digits.isdecimal() else None
