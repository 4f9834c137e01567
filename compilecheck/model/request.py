"""Describes what the user asks for: compile options, tasks and limits."""

import enum
import math
import re
from collections.abc import Iterable
from dataclasses import dataclass

from .codec import Tagged
from .errors import UsageError, choose

BACKENDS = ("eager", "aot_eager", "inductor")
"""The backends are in the order of torch.compile's stages: each runs the ones before it."""
MODES = ("default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")
FORMATS = ("text", "json", "markdown", "sarif", "html", "github")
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
    export: bool = False
    ops_only: bool = False
    """Audit only custom ops, as `fix` does, which has no change for another kernel."""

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
class TraceTask(Tagged):
    cold: bool = True
    """Trace before the first uncompiled call as well as after it."""
    audits: bool = False
    """Go on to the audit in the same process, which has already loaded the target and built its kernels."""


@dataclass(frozen=True)
class AuditTask(Tagged):
    addresses: bool = False
    """Follow raw addresses across graph breaks."""
    with_breaks: str | None = None
    """Compare the results under this backend, with graph breaks allowed."""
    ops_only: bool = False
    safe: bool = True
    risky: bool = True
    """Run the trials that could corrupt memory."""
    after_crash: bool = False
    """Only find out whether an op's overrun explains the target's crash."""


@dataclass(frozen=True)
class BenchTask(Tagged):
    seconds: float = DEFAULT_BENCH_SECONDS
    """All the timed rounds together take this long."""
    cuda_graphs: bool = True

    @classmethod
    def validated(cls, seconds: float, cuda_graphs: bool, limits: "Limits") -> "BenchTask":
        if not 0 < seconds < limits.seconds:
            raise UsageError(
                f"the seconds to time for must be above 0, and below the time limit of {limits.seconds:g}."
            )
        return cls(seconds, cuda_graphs)


@dataclass(frozen=True)
class ValuesTask(Tagged):
    """Report what the expressions of an instrumented copy evaluate to."""


@dataclass(frozen=True)
class SampleTask(Tagged):
    """Call one kernel on varied arguments, and report the contract that each call shows."""

    op: str | None = None
    """Names an existing op. Otherwise the kernel is the function that `CAPTURE` decorates."""


@dataclass(frozen=True)
class RecordTask(Tagged):
    """Save what the original code returns for the examples and their variations."""

    folder: str


@dataclass(frozen=True)
class ReplayTask(Tagged):
    """Compare an edited copy with some of the saved results."""

    folder: str
    trials: tuple[int, ...]
    compiled: bool


@dataclass(frozen=True)
class TraceRecordedTask(Tagged):
    """Trace the target with some of the recorded calls as its examples."""

    folder: str
    trials: tuple[int, ...]


@dataclass(frozen=True)
class ExportTask(Tagged):
    """Export the target into the folder or, if it `loads`, compare the target with the program that is there."""

    folder: str
    loads: bool


@dataclass(frozen=True)
class ReproduceTask(Tagged):
    """Make each of the job's recorded calls again, and compare its results with the recorded ones."""


@dataclass(frozen=True)
class ListKernelsTask(Tagged):
    """List what the modules of the job's package define."""


Task = (
    ReproduceTask
    | ListKernelsTask
    | TraceTask
    | ExportTask
    | AuditTask
    | BenchTask
    | ValuesTask
    | SampleTask
    | RecordTask
    | ReplayTask
    | TraceRecordedTask
)


@dataclass(frozen=True)
class FromRecording:
    """Says which function a job runs in place of its target, and on which of the calls that `survey` has recorded."""

    package: str
    function: str = ""
    modules: tuple[str, ...] = ()
    files: tuple[str, ...] = ()
    search_path: tuple[str, ...] = ()
    is_entry: bool = True
    left_out: tuple[str, ...] = ()
    """Each says why one more call of the function is not among the files."""


@dataclass(frozen=True)
class Job:
    """Describes one target and what to do with it, as it is handed to a worker."""

    target: str
    start: str
    options: CompileOptions = CompileOptions()
    specs: tuple[str, ...] = ()
    inputs: str | None = None
    device: str | None = None
    no_grad: bool = False
    adapt: tuple[str, ...] = ()
    reference: str | None = None
    autocast: str | None = None
    recording: FromRecording | None = None
    is_large: bool = False
    """Each run of the whole target is costly, so few variants of its inputs are tried. Only `fix` gives it."""
    worker: int = 0
    """Workers that run side by side take turns among the GPUs."""
    task: Task = TraceTask()
    first_trial: int = 0
    """The worker begins at this trial, after a crash in the one before."""
    copies: dict[str, str] | None = None
    """Maps the real path of a file to an edited copy that runs in its place. Only `fix` gives it."""


@dataclass(frozen=True)
class Limits:
    seconds: float = DEFAULT_TIMEOUT
    memory: int | None = None
    """The limit is in bytes. `None` leaves it to the runner, which knows the machine."""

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


class Purpose(enum.Enum):
    WARMING = enum.auto()
    """An import, or a fixture that several tests share, makes graphs that those tests may count on."""
    TESTING = enum.auto()
    COUNTING = enum.auto()
    """A test that limits its recompiles must make its own graphs, apart from those that were warmed for it."""
