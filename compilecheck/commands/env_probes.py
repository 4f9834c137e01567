"""Implements `env` without `--quick`, which judges an environment by compiling and importing in it."""

import dataclasses
import os
import tempfile
from collections.abc import Callable
from dataclasses import dataclass

from ..environment.caches import usable_folder
from ..environment.facts import Environment, Library
from ..environment.local import examine
from ..model.env_checks import EnvCheck, Gpu, Step
from ..model.events import Died, EnvChecked, GpusFound, Printed, Spawned, last
from ..model.report import BackendResult, NotChecked, Outcome, Problem, Report, Severity, Status
from ..model.request import Limits, format_size
from ..rules.diagnosis import Diagnosis, last_line, signs_in
from ..rules.environment import inspect
from ..runner.supervisor import Supervisor
from ..settings.policy import Policy
from .env import TURN_COMPILING_OFF, report_on
from .results.problems import how_it_died

_CACHE_FOLDERS = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "COMPILECHECK_CACHE_DIR")
_TURN_CACHES_OFF = (
    "TORCHINDUCTOR_FX_GRAPH_CACHE",
    "TORCHINDUCTOR_FORCE_DISABLE_CACHES",
    "TORCH_COMPILE_FORCE_DISABLE_CACHES",
)


@dataclass(frozen=True)
class Answer:
    output: str = ""
    error: str | None = None
    """The error starts with the output, since a compiler prints its complaint and Python only its exit status."""
    seconds: float | None = None
    gpus: tuple[Gpu, ...] = ()
    unloadable: tuple[str, ...] = ()
    overrun: tuple[Outcome, str] | None = None

    @property
    def row(self) -> BackendResult:
        if self.overrun:
            return BackendResult(Status.SKIPPED, self.overrun[1])
        if failure := self.error or "\n".join(self.unloadable[:1]):
            return BackendResult(Status.FAIL, last_line(failure), self.seconds)
        return BackendResult(Status.PASS, seconds=self.seconds)


def run_env_check(supervisor: Supervisor, env_check: EnvCheck) -> Answer:
    events = supervisor.run(env_check)
    done, died = last(events, EnvChecked), last(events, Died)
    found, printed = last(events, GpusFound), last(events, Printed)
    output = printed.tail if printed else ""
    if done:
        error = done.error and f"{output}\n{done.error}"
        return Answer(output, error, done.seconds, found.gpus if found else (), done.unloadable)
    assert died
    if died.out_of_seconds:
        return Answer(output, overrun=(Outcome.TIMEOUT, f"stopped after {died.out_of_seconds:g} s"))
    if died.out_of_memory:
        return Answer(
            output, overrun=(Outcome.MEMORY, f"stopped at the memory limit of {format_size(died.out_of_memory)}")
        )
    if not last(events, Spawned) and output.strip():
        return Answer(output, output)
    return Answer(output, f"{output}\nError: the process {how_it_died(died)}")


def judge_by_running(python: str, limits: Limits, policy: Policy, progress: Callable[[EnvCheck], None]) -> Report:
    environment = examine(python, with_libraries=True)
    assert environment.python
    if environment.torch is None or environment.python.version.release < (3, 10):
        gap = NotChecked("real compiles and imports", "the probes need torch, and Python 3.10 or newer")
        return report_on(python, environment, inspect(environment), policy, [gap])
    with (
        tempfile.TemporaryDirectory(prefix="compilecheck-", dir=usable_folder(), ignore_cleanup_errors=True) as caches,
        Supervisor(python, (), limits, variables=_probe_variables(caches)) as supervisor,
    ):
        run = _Probes(environment, supervisor, progress)
        run.all()
    rows = {str(env_check): row for env_check, row in run.rows.items()}
    return report_on(python, run.environment, run.diagnosis.findings, policy, run.gaps, rows, run.notes, run.stopped)


def _probe_variables(caches: str) -> dict[str, str]:
    """Return the probes' variables. Caches are empty, so all is built, but on, since making a key can fail too."""
    kept = {name: value for name, value in os.environ.items() if name not in (*TURN_COMPILING_OFF, *_TURN_CACHES_OFF)}
    folders = {name: os.path.join(caches, name) for name in _CACHE_FOLDERS}
    return {**kept, **folders, "PYTHONDONTWRITEBYTECODE": "1"}


class _Probes:
    def __init__(self, environment: Environment, supervisor: Supervisor, progress: Callable[[EnvCheck], None]) -> None:
        self._supervisor, self._progress = supervisor, progress
        self.environment, self.diagnosis = environment, Diagnosis(environment)
        self.rows: dict[EnvCheck, BackendResult] = {}
        self.gaps: list[NotChecked] = []
        self.notes: list[str] = []
        self.stopped: tuple[Outcome, Problem] | None = None

    def all(self) -> None:
        first = EnvCheck(Step.FIND_GPUS)
        answer = self._run(first)
        if answer.error or answer.overrun:
            if answer.error and not self.diagnosis.explain(f"`{first}`", answer.error):
                problem = Problem(f"torch does not start: {last_line(answer.error)}", traceback=answer.error)
                self.stopped = Outcome.TARGET_ERROR, problem
            self.gaps.append(NotChecked("real compiles and imports", "torch does not start"))
            return
        self._settle_gpus(answer)
        self._compile()
        self._build_fast_path()
        for library in self.environment.libraries:
            self._import(library)

    def _run(self, env_check: EnvCheck) -> Answer:
        self._progress(env_check)
        answer = run_env_check(self._supervisor, env_check)
        self.rows[env_check] = answer.row
        if answer.overrun and not self.stopped:
            remedy = "If it needs more, allow it with --timeout or --max-memory."
            self.stopped = answer.overrun[0], Problem(f"{env_check}: {answer.overrun[1]}", remedy)
        return answer

    def _settle_gpus(self, answer: Answer) -> None:
        before = self.environment
        if answer.gpus != before.gpus:
            examined = examine(before.host.executable, gpus=answer.gpus)
            self.environment = dataclasses.replace(examined, libraries=before.libraries)
            self.diagnosis = Diagnosis(self.environment)
        if before.gpus and not answer.gpus:  # torch only warns of a driver that is too old
            self.diagnosis.explain("finding a GPU", answer.output)
            self.gaps.append(NotChecked("GPUs", f"the machine has {before.gpus[0].name}, but torch sees none"))
        elif not answer.gpus:
            is_for_gpu = before.torch and before.torch.is_for_gpu
            self.gaps.append(NotChecked("GPUs", "torch sees none" if is_for_gpu else "this is a CPU build of torch"))

    def _compile(self) -> None:
        gpus = self.environment.gpus or ()
        env_checks = [EnvCheck(Step.COMPILE, "cpu")]
        env_checks += (EnvCheck(step, gpu.device) for gpu in gpus for step in (Step.COMPILE, Step.LAUNCH))
        for env_check in env_checks:
            if error := self._run(env_check).error:
                self.diagnosis.blame(str(env_check), error)
        if all(self.rows[env_check].status is Status.PASS for env_check in env_checks):
            self.diagnosis.clear(list(map(str, env_checks)))

    def _build_fast_path(self) -> None:
        """Try to build the fast path. Ops work without it, so a failure is a note and not a finding."""
        env_check = EnvCheck(Step.FAST_PATH)
        if error := self._run(env_check).error:
            self.rows[env_check] = BackendResult(Status.SKIPPED, "not available")
            self.notes.append(
                f"Ops from compilecheck.custom_op and jit_op will be as slow as torch's own: {error.splitlines()[-1]}."
            )

    def _import(self, library: Library) -> None:
        env_check = EnvCheck(Step.IMPORT, library.name, library.modules, library.binaries)
        answer = self._run(env_check)
        # Only torch's own symbols tell: a binary may lack others until its package has loaded them.
        mismatches = [
            text
            for text in answer.unloadable
            if any(sign.rule == "extension-abi" for sign in signs_in(text, self.environment))
        ]
        self.rows[env_check] = dataclasses.replace(answer, unloadable=tuple(mismatches)).row
        if mismatches:
            self.diagnosis.explain(
                f"loading {library.name}", mismatches[0], Severity.ERROR if answer.error else Severity.WARNING
            )
        elif answer.error:
            severity = Severity.ERROR if library.binaries else Severity.WARNING
            if not self.diagnosis.explain(f"importing {library.name}", answer.error, severity):
                self.notes.append(f"{library.name} cannot be imported, for a cause that no rule knows.")
