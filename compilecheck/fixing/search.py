"""Fixes one cause after another, each with the first change that holds up, until a whole draft is proved."""

import dataclasses
import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from ..model.report import Finding, Severity
from ..rules.breaks import training
from ..rules.breaks.classify import classify
from ..rules.catalog import RULES
from ..rules.rule import Family
from .context import AttemptDepth, FixContext, Step
from .proof import Proof, Prover, compiles, count_findings, key_of, new_errors, require_no_errors
from .reasons import Declined, Reason
from .strategies import proposals, strategies_for, urgency
from .workers import Diagnosis, DraftRunner

MOST_STEPS = 50
_MOST_TRIED = 8
"""At most this many changes are tried for one cause."""
_MOST_PROOFS = 4
_NONE_KNOWN = AttemptDepth.PLANNED, Declined(Reason.UNKNOWN)


@dataclass(frozen=True)
class Stage:
    diagnosis: Diagnosis
    steps: tuple[Step, ...] = ()


def identity(finding: Finding) -> tuple[str, ...]:
    """Return a key that tells the findings in one function apart, wherever their lines move."""
    place = None if finding.op and RULES[finding.rule].family is Family.CORRECTNESS else finding.location
    return *key_of(finding), place.source.strip() if place else finding.op or ""


class Search:
    def __init__(self, runner: DraftRunner, original: Diagnosis, *, plain: bool) -> None:
        self._runner, self._original, self._plain = runner, original, plain
        self._prover = Prover(runner, original)
        self._stages = [Stage(original)]
        self._refuted: dict[frozenset[bytes], Declined] = {}
        """This maps the lines that an edit changes to the reason why a draft with it could not be proved."""
        self.reasons: dict[tuple[str, ...], Declined] = {}
        """This maps a finding's identity to the reason why it is not fixed."""
        # AOTAutograd shows most faults of an op, in a fraction of inductor's time.
        # Each edit to a large target still meets it, when its results are compared.
        is_enough = runner.job.is_large or runner.job.options.backends == ("eager",)
        self._options = dataclasses.replace(
            runner.job.options, backends=("eager" if is_enough else "aot_eager",), mode=None
        )

    def run(self) -> tuple[Stage, Proof] | None:
        for _ in range(_MOST_PROOFS):
            while len(self._stages) <= MOST_STEPS and (stage := self._advance(self._stages[-1])):
                self._stages.append(stage)
            self._retract_new_errors()
            if not (stage := self._stages[-1]).steps:
                return None
            try:
                return stage, self._prover.prove(stage.diagnosis.draft, stage.steps)
            except Declined as declined:
                named = (at for at, step in enumerate(stage.steps) if step.op and step.op == declined.fields.get("op"))
                self._retract(next(named, len(stage.steps) - 1), declined)
                self.reasons.clear()
        self._retract(0, next(reversed(self._refuted.values())))
        return None

    def so_far(self) -> tuple[Stage, Proof] | None:
        """Return the edits that have been proved one by one. This starts no further work."""
        self._retract_new_errors()
        stage = self._stages[-1]
        return (stage, self._prover.so_far(stage.diagnosis, stage.steps)) if stage.steps else None

    def _retract_new_errors(self) -> None:
        """Take steps back, the last one first, until the draft has no error that the original lacks."""
        while True:
            result = self._stages[-1].diagnosis.result
            try:
                return require_no_errors(result, new_errors(self._original.result, result))
            except Declined as declined:
                self._retract(len(self._stages) - 2, declined)

    def _retract(self, at: int, reason: Declined) -> None:
        """Take back the step at this position and all later ones."""
        diagnoses = [stage.diagnosis for stage in self._stages[at:]]
        for earlier, later in itertools.pairwise(diagnoses):
            kept = set(map(identity, later.result.findings))
            self.reasons |= {key: reason for key in map(identity, earlier.result.findings) if key not in kept}
        self._refuted |= {later.draft.changed_text(diagnoses[0].draft): reason for later in diagnoses[1:2]}
        del self._stages[at + 1 :]

    def _advance(self, stage: Stage) -> Stage | None:
        context = FixContext(stage.diagnosis, self._runner, plain=self._plain)
        findings = (finding for finding in stage.diagnosis.result.findings if finding.severity is not Severity.NOTE)
        for finding in sorted(filter(strategies_for, findings), key=urgency):
            if identity(finding) not in self.reasons:
                context.reasons.clear()
                if found := next(self._stages_without(finding, stage, context), None):
                    return found
                _, self.reasons[identity(finding)] = max(context.reasons, key=lambda pair: pair[0], default=_NONE_KNOWN)
        return None

    def _stages_without(self, finding: Finding, stage: Stage, context: FixContext) -> Iterator[Stage]:
        with context.attempt():
            cause = context.cause(finding)
            if not cause.places:
                raise Declined(Reason.INSTALLED)
            if any(classify(site) in training.KINDS for site in context.sites(cause)):
                raise Declined(Reason.TRAINING_STEP)
            self._runner.announce(f"fixing {finding.rule} in `{cause.places[-1].location.function}`")
            for _, step in zip(range(_MOST_TRIED), proposals(cause, context), strict=False):
                with context.attempt(AttemptDepth.PLANNED if step.is_last_resort else AttemptDepth.TRIED):
                    yield self._tried(step, finding, stage)

    def _tried(self, step: Step, finding: Finding, stage: Stage) -> Stage:
        if reason := self._refuted.get(step.draft.changed_text(stage.diagnosis.draft)):
            raise reason
        self._runner.warm_up_inductor()
        before, after = stage.diagnosis, self._runner.trace(step.draft, self._options)
        errors = [
            error
            for error in new_errors(before.result, after.result)
            if error.rule == "data-dependent"
            or not strategies_for(error)
            or self._prover.is_in_new_code(error, step.draft, before.draft)
        ]
        require_no_errors(after.result, errors)
        gone = count_findings(before.result) - count_findings(after.result)
        if key_of(finding) not in gone:
            raise Declined(Reason.NOT_REMOVED)
        self._prover.require_same_results(step.draft, [step], compiled=compiles(after.result))
        edit = dataclasses.replace(step.edit, rules=tuple(dict.fromkeys(rule for rule, _, _ in gone)))
        return Stage(after, (*stage.steps, dataclasses.replace(step, edit=edit)))
