"""Summarises an environment in a few lines, and lists what could not be told about it."""

from collections.abc import Iterator

from ...environment.builds import series
from ...environment.caches import MOST_FILES
from ...environment.facts import Environment
from ...model.report import NotChecked
from ...rules.environment.python_unsupported import newest_python
from ...rules.environment.releases import RELEASES
from ...rules.environment.wanted import wanted_triton


def versions(environment: Environment) -> dict[str, str]:
    known = {
        "python": environment.python and environment.python.version,
        "torch": environment.torch and environment.torch.version,
        "triton": next((provider.version for provider in environment.providers_in_use), None),
        "executable": environment.host.executable if environment.is_local else None,
    }
    return {name: str(value) for name, value in known.items() if value}


def facts(environment: Environment) -> dict[str, str]:
    torch, python, tools = environment.torch, environment.python, environment.tools
    rows = {}
    if python:
        rows["Python"] = f"{python.version}{', free-threaded' if python.free_threaded else ''}"
    if torch:
        build = f", built for {torch.vendor.value} {torch.toolkit or ''}".rstrip() if torch.vendor else ""
        rows["torch"] = f"{torch.version}{build}"
        rows["triton"] = _triton(environment)
    if environment.gpus is not None and torch and torch.is_for_gpu:
        gpus = (gpu.name + (f" (sm_{gpu.capability})" if gpu.capability else "") for gpu in environment.gpus)
        rows["GPU"] = ", ".join(gpus) or "none"
    named = {"C++": tools.cxx, "C": tools.cc, "nvcc": tools.nvcc, "ld.lld": tools.lld, "HIP": tools.hip_runtime}
    for name, tool in named.items():
        if tool and environment.is_local:
            rows[name] = tool.evidence if tool.path else "none"
    return rows


def _triton(environment: Environment) -> str:
    installed = " and ".join(map(str, environment.providers_in_use))
    if not installed and environment.package:
        installed = environment.package.path
    wanted, torch = wanted_triton(environment), environment.torch
    if not installed and torch and torch.vendor and not torch.is_for_gpu:
        return "none, and a CPU build needs none"
    return f"{installed or 'none'}{f'; torch wants {wanted}' if wanted else ''}"


def unknowns(environment: Environment) -> Iterator[NotChecked]:
    torch = environment.torch
    if torch is None:
        return
    side = "newer" if series(torch.version) > max(RELEASES) else "older"
    unknown = f"torch {torch.version} is {side} than the table of releases, so this is unknown"
    if environment.providers and wanted_triton(environment) is None:
        yield NotChecked("triton's release", unknown)
    if environment.python is None:
        yield NotChecked("Python's release", "the listing does not give it")
    elif newest_python(torch) is None:
        yield NotChecked("Python's release", unknown)
    if not environment.providers and not environment.is_local:
        if torch.vendor is None:
            yield NotChecked("whether triton is needed", "the listing does not show which build of torch this is")
        elif torch.is_for_gpu and not environment.lists_every_provider:
            yield NotChecked("whether triton is installed", "this seems to be only part of a listing")
    for cache in environment.caches:
        if not cache.read_whole:
            yield NotChecked(f"the rest of the {cache.owner} cache", f"only its first {MOST_FILES:,} files are read")
