"""What the user asks for."""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from .errors import UsageError, choose
from .studies import Study

BACKENDS = ("eager", "aot_eager", "inductor")
"""In the order of torch.compile's stages: each runs the ones before it."""
MODES = ("default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")
FORMATS = ("text", "json", "markdown", "sarif", "html")
DEFAULT_TIMEOUT = 600.0
DEFAULT_BENCH_SECONDS = 2.0

_UNITS = {"K": 2**10, "M": 2**20, "G": 2**30, "T": 2**40}


@dataclass(frozen=True)
class CompileOptions:
    backends: tuple[str, ...] = BACKENDS
    dynamic: bool | None = None
    mode: str | None = None
    quick: bool = False
    """Leave out the audit."""

    @classmethod
    def validated(
        cls, backends: Iterable[str], dynamic: bool | None, mode: str | None, quick: bool = False
    ) -> "CompileOptions":
        wanted = {choose("backend", backend, BACKENDS) for backend in backends}
        if not wanted:
            raise UsageError(f"no backend was given. Choose from {', '.join(BACKENDS)}.")
        if dynamic not in (None, True, False):
            raise UsageError(f"dynamic must be True, False or None, not {dynamic!r}.")
        if mode is not None and choose("mode", mode, MODES) and "inductor" not in wanted:
            raise UsageError(f"mode `{mode}` applies to the inductor backend, which was not chosen.")
        return cls(tuple(backend for backend in BACKENDS if backend in wanted), dynamic, mode, bool(quick))


@dataclass(frozen=True)
class AuditPart:
    """Which of the audit's trials to run."""

    addresses: bool = False
    """Whether to follow raw addresses across graph breaks."""
    first: int = 0
    """The number to begin at, after a crash in the one before."""
    safe: bool = True
    risky: bool = True
    """Those that could corrupt memory."""
    after_crash: bool = False
    """Only look whether an op's overrun explains the target's crash."""


@dataclass(frozen=True)
class BenchPlan:
    seconds: float = DEFAULT_BENCH_SECONDS
    """For the timed rounds together."""
    cuda_graphs: bool = True

    @classmethod
    def validated(cls, seconds: float, cuda_graphs: bool, limits: "Limits") -> "BenchPlan":
        if not 0 < seconds < limits.seconds:
            raise UsageError(f"--seconds must be above 0, and below the --timeout of {limits.seconds:g}.")
        return cls(seconds, cuda_graphs)


@dataclass(frozen=True)
class Job:
    """One target, as it is handed to a worker."""

    target: str
    start: str
    options: CompileOptions = CompileOptions()
    specs: tuple[str, ...] = ()
    inputs: str | None = None
    device: str | None = None
    cold: bool = True
    """Whether to trace before the first uncompiled call as well as after it."""
    audit: AuditPart | None = None
    """Given to the worker that audits the target's ops instead of compiling it."""
    study: Study | None = None
    copies: dict[str, str] = field(default_factory=dict)
    """For the real path of a file, that of an edited copy to run in its place."""
    for_fix: bool = False
    """Whether to list the files that the target imports."""
    bench: BenchPlan | None = None
    no_grad: bool = False


@dataclass(frozen=True)
class Limits:
    seconds: float = DEFAULT_TIMEOUT
    memory: int | None = None
    """Bytes; `None` leaves it to the runner, which knows the machine."""

    @classmethod
    def validated(cls, timeout: float | None, max_memory: str | None) -> "Limits":
        if timeout is not None and not 0 < timeout < 1e100:
            raise UsageError("--timeout must be a positive number of seconds.")
        return cls(timeout or math.inf, parse_size(max_memory) if max_memory is not None else None)


def parse_size(text: str) -> int:
    match = re.fullmatch(r"([0-9]{1,12}(?:\.[0-9]*)?)\s*([KMGT])(?:I?B)?", text.strip().upper())
    if not match or not float(match[1]):
        raise UsageError(f"`{text}` is not an amount of memory; write it like `512M` or `2G`.")
    return int(float(match[1]) * _UNITS[match[2]])


def format_size(size: int) -> str:
    unit = next((unit for unit in "TGM" if size >= _UNITS[unit]), "K")
    return f"{size / _UNITS[unit]:.4g}{unit}"
