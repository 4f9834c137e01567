"""The jobs of `fix`."""

from collections.abc import Callable, Sequence

from ..model.events import Emit
from ..model.request import CompileOptions
from ..model.studies import Study, Topic
from ..probes.calls import Call
from ..probes.study import records, replay
from ..probes.study.capture import Capture
from ..probes.study.contract import study_contract
from ..probes.study.values import ValueLog
from ..probes.subject import Subject
from ..probes.trace import trace


class Student:
    """Made before the target is imported, since an instrumented copy calls into it."""

    def __init__(self, study: Study, options: CompileOptions, emit: Emit, scratch: str) -> None:
        self._study, self._options, self._emit, self._scratch = study, options, emit, scratch
        self._values, self._capture = ValueLog(), Capture(study.op)

    def run(self, subject: Subject, remake_calls: Callable[[], Sequence[Call]]) -> None:
        study, emit = self._study, self._emit
        match study.topic:
            case Topic.VALUES:
                for event in self._values.events(subject, remake_calls):
                    emit(event)
            case Topic.CONTRACT:
                study_contract(subject, self._capture, study.first, emit)
            case Topic.RECORD:
                records.Recorder(subject, study, emit).run()
            case Topic.REPLAY:
                replay.replay(subject, study, emit)
            case Topic.COMPILED_REPLAY:
                replay.replay_compiled(subject, study, emit, self._scratch)
            case Topic.VARIANTS:
                records.start_alike(subject, study)
                variants = records.variants_of(subject)
                calls = [variants[number - 1].make() for number in study.trials]
                varied = Subject(subject.target, subject.name, calls, subject.describer)
                trace(varied, self._options, emit, scratch=self._scratch)
