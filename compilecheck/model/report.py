"""Defines the report. Its field names are those of `--format json`."""

import enum
from dataclasses import dataclass, field, replace

from .audit import KernelKind
from .code import Frame

SCHEMA_VERSION = 1


class Severity(str, enum.Enum):
    ERROR = "error"
    WARNING = "warning"
    NOTE = "note"

    def reaches(self, threshold: "Severity") -> bool:
        gravest_first = list(Severity)
        return gravest_first.index(self) <= gravest_first.index(threshold)


class Outcome(str, enum.Enum):
    PASS = "pass"
    FINDINGS = "findings"
    TARGET_ERROR = "target-error"
    CRASH = "crash"
    TIMEOUT = "timeout"
    MEMORY = "memory"
    INTERNAL_ERROR = "internal-error"

    @property
    def exit_status(self) -> int:
        return {Outcome.PASS: 0, Outcome.FINDINGS: 1}.get(self, 2)


class Status(str, enum.Enum):
    PASS = "pass"
    FAIL = "fail"
    SKIPPED = "skipped"


class Change(str, enum.Enum):
    WRAP = "wrap"
    WRAP_PART = "wrap-part"
    """The function cannot become an op as it stands; the launch inside it has to."""
    HOIST = "hoist"
    HOIST_PART = "hoist-part"


@dataclass(frozen=True)
class Location:
    file: str
    line: int
    function: str
    source: str = ""
    column: int | None = None
    end_column: int | None = None

    @classmethod
    def of(cls, frame: Frame) -> "Location":
        return cls(frame.file, frame.line, frame.function, frame.source, frame.column, frame.end_column)


@dataclass(frozen=True)
class Boundary:
    """Names the one function to change so that a group of findings goes away."""

    file: str
    line: int
    function: str
    action: Change


@dataclass(frozen=True)
class Cost:
    """Says what a finding of `bench` costs in one call of the target."""

    seconds: float
    op: str | None = None
    bytes: int | None = None


@dataclass(frozen=True)
class InnerCause:
    """Describes a graph break inside a library, beneath the user's call."""

    rule: str
    message: str
    location: Location | None
    kernel: str | None = None


@dataclass(frozen=True)
class Finding:
    rule: str
    severity: Severity
    message: str
    remedy: str
    location: Location | None = None
    library: str | None = None
    boundary: Boundary | None = None
    call_path: tuple[Location, ...] = ()
    count: int = 1
    notes: tuple[str, ...] = ()
    backend: str | None = None
    dynamo_id: str | None = None
    torch_error: str | None = None
    evidence: tuple[str, ...] = ()
    command: str | None = None
    """This shell command fixes it, and is also the last line of `remedy`."""
    ranks: tuple[int, ...] = ()
    tests: tuple[str, ...] = ()
    repro: str | None = None
    """`--repro` wrote this script for it."""
    fixable: bool = False
    """Under `trace`, this means that `fix` has a change to try. Under `fix`, the diff fixes the finding."""
    cost: Cost | None = None
    op: str | None = None
    """The finding is about this op or `autograd.Function`."""
    declined: str | None = None
    """This is the id of the reason why `fix` leaves it."""
    adapt: str | None = None
    """The remedy is to adapt this package."""
    causes: tuple[InnerCause, ...] = ()

    @property
    def advice(self) -> str:
        return self.remedy.removesuffix(self.command or "").rstrip()


@dataclass(frozen=True)
class BackendResult:
    status: Status
    reason: str | None = None
    seconds: float | None = None
    graphs: int | None = None
    backward: bool = False
    compared: bool = False


class Scope(str, enum.Enum):
    """Says which findings a skipped check could have shown."""

    AUDIT = "audit"
    GPU = "gpu"
    EVERYTHING = "everything"


@dataclass(frozen=True)
class NotChecked:
    what: str
    reason: str
    scope: Scope | None = None


@dataclass(frozen=True)
class Inputs:
    source: str
    arguments: tuple[str, ...]
    calls: int
    guessed: bool
    no_grad: bool = False
    autocast: str | None = None


@dataclass(frozen=True)
class Problem:
    """Says why a target could not be checked."""

    message: str
    remedy: str | None = None
    location: Location | None = None
    call_path: tuple[Location, ...] = ()
    output: str | None = None
    traceback: str | None = None


@dataclass(frozen=True)
class Edit:
    description: str
    rules: tuple[str, ...]
    """The edit fixes findings of these rules."""
    notes: tuple[str, ...] = ()
    changes_behaviour: str | None = None


@dataclass(frozen=True)
class Fix:
    diff: str = ""
    files: tuple[str, ...] = ()
    written: bool = False
    complete: bool = False
    """With the diff, the target passes."""
    plain_torch: bool = False
    edits: tuple[Edit, ...] = ()
    proved: tuple[str, ...] = ()
    not_proved: tuple[NotChecked, ...] = ()
    remaining: tuple[Finding, ...] = ()
    """Holds what `trace` finds once the diff is applied, with the lines that the files then have."""


class Pace(str, enum.Enum):
    FASTER = "faster"
    SLOWER = "slower"
    SAME = "same"
    """The difference is within the noise."""


@dataclass(frozen=True)
class Timing:
    """Holds the seconds per call. Half of the rounds lie between `low` and `high`."""

    median: float
    low: float
    high: float
    peak_bytes: int | None = None
    compile_seconds: float | None = None
    pace: Pace | None = None
    speedup: float | None = None
    """This is the uncompiled median divided by this one."""
    pays_off_after: int | None = None
    """The savings of this many calls make up for the compile time."""


@dataclass(frozen=True)
class Bench:
    device: str
    backward: bool
    rounds: int
    timings: dict[str, Timing]
    shares: dict[str, float] = field(default_factory=dict)
    """Maps the ops that take most of a compiled call's time to their shares of it."""


class Mechanism(str, enum.Enum):
    """Says how `adapt` runs code that Dynamo cannot trace."""

    NO_GRADIENT = "no-gradient"
    SPLIT = "split"
    KEPT_GRAPH = "kept-graph"


class Obstacle(str, enum.Enum):
    """Says why a CUDA graph cannot capture adapted code."""

    ON_THE_CPU = "on-the-cpu"
    WAITS_FOR_THE_GPU = "waits-for-the-gpu"
    RANDOM_ON_THE_HOST = "random-on-the-host"
    SYMBOLIC_SIZES = "symbolic-sizes"
    PYTHON_STATE = "python-state"


@dataclass(frozen=True)
class Adapted:
    kernel: str
    mechanism: Mechanism
    rules_out_cuda_graphs: Obstacle | None = None


@dataclass(frozen=True)
class SurveyedKernel:
    """Says how a kernel of a surveyed package fares."""

    kind: KernelKind
    called_through: str | None = None
    """The calls of this function were checked. It is the kernel itself, or the package's function that leads to it."""
    compiles: Status = Status.SKIPPED
    with_adapt: BackendResult | None = None
    """It is tried only where the graph breaks."""
    audit: Status = Status.SKIPPED
    with_gradients: bool = False
    """A recorded call needs gradients, so the audit could check the backward."""


@dataclass(frozen=True)
class Result:
    target: str
    outcome: Outcome
    backends: dict[str, BackendResult] = field(default_factory=dict)
    findings: tuple[Finding, ...] = ()
    not_checked: tuple[NotChecked, ...] = ()
    inputs: Inputs | None = None
    notes: tuple[str, ...] = ()
    problem: Problem | None = None
    facts: dict[str, str] = field(default_factory=dict)
    probes: dict[str, BackendResult] = field(default_factory=dict)
    fix: Fix | None = None
    bench: Bench | None = None
    adapted: tuple[Adapted, ...] = ()
    kernel: SurveyedKernel | None = None
    output: str | None = None
    """The target printed this in one uncompiled call."""


@dataclass(frozen=True)
class BaselineEntry:
    """Describes a known finding. It has no line number, so that it survives edits around it."""

    file: str
    function: str
    code: str
    """This is the line without its comment; for a finding that has no place, the message."""
    copy: int
    """This many equal lines come before it in the function."""
    rule: str
    severity: Severity
    seen_in: tuple[str, ...]
    """It was seen in these targets, tests or programs, and is stale once they have all run without it."""


@dataclass(frozen=True)
class BaselineUse:
    file: str
    known: int
    stale: tuple[BaselineEntry, ...]
    updated: bool
    added: int


@dataclass(frozen=True)
class Survey:
    """Holds what `survey` has to say about the package as a whole."""

    package: str
    command_status: int | None = None
    problem: Problem | None = None
    not_checked: tuple[NotChecked, ...] = ()


@dataclass(frozen=True)
class Report:
    command: str
    environment: dict[str, str]
    results: tuple[Result, ...]
    baseline: BaselineUse | None = None
    survey: Survey | None = None
    not_called: tuple[str, ...] = ()
    """Under `survey`, the command called none of these kernels."""

    @property
    def exit_status(self) -> int:
        if self.survey and self.survey.problem:
            return Outcome.TARGET_ERROR.exit_status
        return max((result.outcome.exit_status for result in self.results), default=0)

    def failed_with(self, problem: Problem) -> "Report":
        """Return the report with this problem in each result that has none."""
        results = (
            result if result.problem else replace(result, outcome=Outcome.TARGET_ERROR, problem=problem)
            for result in self.results
        )
        return replace(self, results=tuple(results))
