"""Records the compiles of a pytest run, each under the test, fixture or import that it belongs to."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

from .._torch.dynamo_import import when_dynamo_loads
from ..model.events import BreakSeen, CheckerFailed, Compiled, Event, LimitReached, Started, Unwatched
from ..model.request import Purpose
from ..runner.child_scanner import ChildScanner

if TYPE_CHECKING:
    from ..probes.watch.catching import Raised
    from ..probes.watch.periods import Period, Periods
    from ..probes.watch.recording import Recording


class Observed:
    """Holds the events of one test, or of one stretch between tests."""

    def __init__(self, purpose: Purpose, *, is_checked: bool) -> None:
        self.purpose, self.is_checked = purpose, is_checked
        self.events: list[Event] = []
        self.in_forks: list[Event] = []
        self.pid = os.getpid()
        self.period: Period | None = None
        self._errors: dict[int, Raised] = {}
        """Holds the errors that reached the caller, by the position of their compile's first event."""

    def on_raise(self, raised: "Raised") -> None:
        self._errors[len(self.events) - 1] = raised

    def unexpected(self, test_file: Path | None) -> list[Event]:
        """Return the events, less those of errors that the test itself caught, as with `pytest.raises`."""
        kept, is_expected = [], False
        for at, event in enumerate(self.events):
            if isinstance(event, Compiled):
                is_expected = at in self._errors and _was_expected(self._errors[at], test_file)
            if not (is_expected and _was_raised(event)):
                kept.append(event)
        return kept


class Watcher:
    """Records compiles without importing torch: a test that compiles has imported Dynamo by then."""

    def __init__(self, start: Path) -> None:
        self._start = start
        self.current = Observed(Purpose.WARMING, is_checked=False)
        self._recording: Recording | None = None
        self._periods: Periods | None = None
        self._scanner: ChildScanner | None = None
        self._has_tried_scanner = False
        self._failure: CheckerFailed | None = None
        self._stop_waiting = when_dynamo_loads(self._attach)

    def switch_to(self, observed: Observed) -> Observed:
        """Return what was being observed until now."""
        ending, self.current = self.current, observed
        try:
            if self._recording and self._periods:
                self._recording.observer.stop_counting_calls()
                self._periods.switch_to(self._period(observed, self._recording))
            for event in self._scanner.new_events() if self._scanner else ():
                (ending.events if isinstance(event, Unwatched) else ending.in_forks).append(event)
        except Exception as error:  # it must not become the test's
            self._failure = CheckerFailed.while_loading(error)
        if self._failure:
            ending.events.append(self._failure)
        return ending

    def scan_for_children(self) -> None:
        if not self._has_tried_scanner:
            self._has_tried_scanner = True
            try:
                self._scanner = ChildScanner(self._start)
            except Exception as error:  # the report shows it, and no test fails for it
                self._failure = CheckerFailed.while_loading(error)

    def close(self) -> None:
        self._stop_waiting()
        if self._recording:
            self._recording.observer.remove()
        if self._scanner:
            self._scanner.close()

    def _attach(self) -> None:
        try:
            from ..probes.watch.periods import Periods
            from ..probes.watch.recording import Recording

            self._recording = recording = Recording(str(self._start))
            self._periods = recording.observer.listener = periods = Periods(self._period(self.current, recording))
            recording.observer.follow(periods.on_called, periods.on_reset)
        except Exception as error:  # it must not become that of the test's import
            self._failure = CheckerFailed.while_loading(error)

    def _period(self, observed: Observed, recording: "Recording") -> "Period":
        from ..probes.target.describe import environment
        from ..probes.watch.periods import Period
        from ..probes.watch.recording import Recorder

        def emit(event: Event) -> None:
            if os.getpid() == observed.pid:
                observed.events.append(event)
            elif self._scanner:
                self._scanner.folder.emit(event)

        if observed.period is None:
            observed.events.append(Started(environment()))
            recorder = Recorder(recording, emit, observed.on_raise)
            observed.period = Period(recorder, emit, observed.purpose, observed.is_checked)
        return observed.period


def _was_raised(event: Event) -> bool:
    return (isinstance(event, BreakSeen) and event.raised) or (isinstance(event, LimitReached) and not event.silent)


def _was_expected(raised: "Raised", test_file: Path | None) -> bool:
    """Return whether the test expected the error. A catch that falls back to uncompiled code does not count."""
    catcher = raised.catcher()
    if catcher is None:
        return True
    return Path(catcher.file) == test_file or catcher.module.partition(".")[0] in ("_pytest", "unittest")
