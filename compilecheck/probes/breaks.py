"""The probe for graph breaks: trace from the entry, and survey whatever lies behind a break."""

from .._torch import dry_run
from .._torch.watch import TracedBreak, Watch
from ..model.breaks import Footing
from ..model.events import BreakSeen, Emit, Entered, Phase, Unchecked
from .calls import Call
from .ledger import Ledger
from .subject import Subject
from .survey import Survey

MOST_CALLS_SURVEYED = 16


class BreakProbe:
    def __init__(self, subject: Subject, dynamic: bool | None, emit: Emit) -> None:
        self._subject, self._dynamic, self._emit = subject, dynamic, emit
        self._ledger = Ledger(subject.describer)
        self._survey = Survey(subject.describer, self._ledger)
        self.found_any = False

    def search(self, *, warm: bool) -> bool:
        """Find every break of the example calls; say whether there was one."""
        calls = self._subject.calls[:MOST_CALLS_SURVEYED]
        broken = [call for call in calls if self._breaks_from_entry(call)]
        if broken:
            self._look_behind(broken, warm=warm)
            if len(self._subject.calls) > len(calls):
                self._emit(Unchecked("breaks in later calls", f"only the first {len(calls)} calls are searched"))
        return bool(broken)

    def search_behind(self, found: TracedBreak, watch: Watch, call: Call) -> None:
        """Go on from a break that a real compile has met."""
        self._ledger.traced(watch.lines, watch.codes)
        self._ledger.add(found, (), Footing.ENTRY)
        self._look_behind([call], warm=True)

    def _breaks_from_entry(self, call: Call) -> bool:
        with self._subject.fresh(call) as twin:
            answer = dry_run.dry_run(self._subject.target, twin.args, twin.kwargs, self._dynamic)
        self._ledger.traced(answer.lines, answer.codes)
        for found in answer.breaks:
            self._ledger.add(found, (), Footing.ENTRY)
        return bool(answer.breaks)

    def _look_behind(self, calls: list[Call], *, warm: bool) -> None:
        self.found_any = True
        self._report(warm)  # now, in case the run below never returns
        self._emit(Entered(Phase.SURVEY))
        for call in calls:
            with self._subject.fresh(call) as twin:
                self._survey.run(self._subject.target, twin)
        self._report(warm)
        self._emit(self._ledger.close_pass())
        for gap in list(dict.fromkeys(self._survey.gaps))[:3]:
            self._emit(Unchecked("further breaks", gap))

    def _report(self, warm: bool) -> None:
        for found in self._ledger.take_breaks():
            self._emit(BreakSeen(found, warm))
