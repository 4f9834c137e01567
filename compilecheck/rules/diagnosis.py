"""Combines the faults that an environment's facts show with those that real runs have hit."""

import dataclasses
import re
from collections.abc import Iterator, Sequence

from ..environment.facts import Environment
from ..model.report import Finding, Severity
from . import logs
from .compiling import backend_failure
from .environment import inspect

_HAVE_SEVERAL_CAUSES = ("build-tool-missing", "compiler-missing", "cuda-toolchain", "rocm-toolchain", "extension-abi")
_HIDDEN_FROM_PROBES = ("cache-unusable", "triton-shadowed", "extension-abi")
"""Compile probes build in folders of their own, and import neither from the working directory nor any extension."""


def signs_in(error: str, environment: Environment) -> list[Finding]:
    return [finding for _, finding in logs.findings([error], environment, logs.ENVIRONMENT_SIGNS)]


def last_line(error: str) -> str:
    """Return the line of a traceback that names the exception."""
    lines = [line for line in error.splitlines() if line.strip()]
    named = [line for line in lines if line.partition(":")[0].endswith(("Error", "Exception", "Compiler", "Missing"))]
    words = (named or lines or [""])[-1].strip()
    if "CppCompileError" in words:  # which says nothing, and is followed by what the compiler said
        said = [line.strip() for line in error.rpartition("\nOutput:")[2].splitlines() if line.strip()]
        words = next((line for line in said if re.search(r"error|cannot", line)), said[0] if said else words)
    return words[:240]


class Diagnosis:
    def __init__(self, environment: Environment) -> None:
        self._environment = environment
        self.findings = inspect(environment)
        self._confirmed: set[int] = set()

    @property
    def confirmed(self) -> list[Finding]:
        """Return the findings that explain an error which was really raised."""
        return [self.findings[index] for index in sorted(self._confirmed)]

    def explain(self, what: str, error: str, severity: Severity = Severity.ERROR) -> bool:
        """Record that `what` failed with this error, and return whether a rule knows why."""
        seen = signs_in(error, self._environment)
        for finding in seen:
            proof = f"{what} fails: {finding.evidence[0]}"
            causes = list(self._causes_of(finding))
            for index in causes:
                self._confirm(index, proof, severity)
            if not causes:
                self._add(dataclasses.replace(finding, severity=severity, evidence=(proof, *finding.evidence[1:])))
        return bool(seen)

    def blame(self, what: str, error: str) -> None:
        """Record that a probe failed, which only the environment can have caused."""
        if self.explain(what, error):
            return
        proof = f"{what} fails: {last_line(error)}"
        suspects = list(self._faults_of_triton()) if "triton" in error.lower() else []
        for index in suspects:
            self._confirm(index, proof, Severity.ERROR)
        if not suspects:
            self._add(backend_failure.for_environment(proof, error, self._environment.host.executable))

    def clear(self, probes: Sequence[str]) -> None:
        """Record that every compile probe passed, and lower the errors that this disproves to warnings."""
        proof = f"{' and '.join(probes)} work{'' if probes[1:] else 's'} all the same"
        for index, finding in enumerate(self.findings):
            if finding.severity is Severity.ERROR and finding.rule not in _HIDDEN_FROM_PROBES:
                evidence = (*finding.evidence, proof)
                self.findings[index] = dataclasses.replace(finding, severity=Severity.WARNING, evidence=evidence)

    def _causes_of(self, seen: Finding) -> Iterator[int]:
        # Any fault of triton's installation can raise the errors of any other.
        if seen.rule.startswith("triton-") and seen.command:
            yield from self._faults_of_triton()
            return
        for index, known in enumerate(self.findings):
            needs_same_remedy = seen.rule in _HAVE_SEVERAL_CAUSES or seen.rule.startswith("triton-")
            if known.rule == seen.rule and (known.remedy == seen.remedy or not needs_same_remedy):
                yield index

    def _faults_of_triton(self) -> Iterator[int]:
        return (index for index, finding in enumerate(self.findings) if finding.rule.startswith("triton-"))

    def _confirm(self, index: int, proof: str, severity: Severity) -> None:
        known = self.findings[index]
        gravest = known.severity if known.severity.reaches(severity) else severity
        evidence = known.evidence if index in self._confirmed else (*known.evidence, proof)
        self.findings[index] = dataclasses.replace(known, severity=gravest, evidence=evidence)
        self._confirmed.add(index)

    def _add(self, finding: Finding) -> None:
        self._confirmed.add(len(self.findings))
        self.findings.append(finding)
