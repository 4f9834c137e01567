"""Defines the hooks that watch a test and give its verdict."""

import dataclasses
import os
import re
from collections.abc import Callable, Generator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import pytest

from .._torch.dynamo_import import when_dynamo_loads
from ..model.codec import encode
from ..model.errors import UsageError
from ..model.events import Compiled, Event, Started, last
from ..model.report import Outcome, Report, Result
from ..model.request import Purpose
from ..model.targets import is_importable, no_such_package
from ..render import text
from ..render.literal import literal
from ..settings.policy import Policy
from .judging import Unowned, judged, unowned, unowned_in
from .settings import ItemSettings, Settings
from .summary import Summary, Verdict
from .watcher import Observed, Watcher

if TYPE_CHECKING:
    from ..api.report import CheckReport


@dataclass
class _Test:
    name: str
    settings: ItemSettings
    observed: Observed | None = None
    asserted: list[Report] = field(default_factory=list)
    """Holds the reports of `assert_compiles`, less those whose failure the test expected."""
    has_asserted: bool = False
    result: Result | None = None
    is_tearing_down: bool = False


_TEST = pytest.StashKey[_Test]()
_REPORT = "compilecheck_report"
"""The error from `assert_compiles` carries its report, since keeping the error would keep the test's tensors."""
_OURS = "compilecheck_failed_it"
_EMPTY_RECORD = re.compile(r"^\S*DEBUG\S* +\S*torch\.__trace:\S+ *(?:\n|\Z)", re.MULTILINE)


class Checker:
    def __init__(self, config: pytest.Config, watcher: Watcher) -> None:
        self._settings, self._watcher = Settings.of(config), watcher
        self._verbose = config.option.verbose > 1
        self.summary = Summary(config, self._settings)
        self._unowned: list[Unowned] = []
        self._test: _Test | None = None
        if self._settings.adapt:
            config.add_cleanup(when_dynamo_loads(self._adapt))

    def _adapt(self) -> None:
        from ..adapting import adapt_by_name

        for package in self._settings.adapt:
            adapt_by_name(package)

    @pytest.hookimpl(tryfirst=True)
    def pytest_collectstart(self) -> None:
        """Scan for child processes. pytest-xdist's controller never gets here, and its workers watch themselves."""
        if self._settings.checks_all:
            self._watcher.scan_for_children()

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None]:
        test = _Test(self._name(item), ItemSettings(False, False, self._settings.policy, None))
        item.stash[_TEST] = self._test = test
        complaint = None
        try:
            test.settings = ItemSettings.of(item, self._settings)
        except UsageError as error:
            complaint = f"@pytest.mark.compilecheck: {literal(str(error))}"
        if unknown := [package for package in self._settings.adapt if not is_importable(package)]:
            complaint = f"[tool.compilecheck]: {no_such_package(unknown[0])}"
        is_watched = test.settings.is_watched
        counts = is_watched and test.settings.max_recompiles is not None
        observed = Observed(Purpose.COUNTING if counts else Purpose.TESTING, is_checked=is_watched)
        self._end_gap_between_tests(observed)
        if is_watched:
            test.observed = observed
            self._watcher.scan_for_children()
        yield  # first, since other plugins tear down what they expect to have set up
        if complaint:
            pytest.fail(complaint, pytrace=False)

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(
        self, fixturedef: pytest.FixtureDef[Any], request: pytest.FixtureRequest
    ) -> Generator[None, object, object]:
        if fixturedef.scope == "function":
            return (yield)
        # What it runs would count against whichever test came first.
        is_checked = self._settings.checks_all or self._watcher.current.is_checked
        interrupted = self._watcher.switch_to(Observed(Purpose.WARMING, is_checked=is_checked))
        try:
            return (yield)
        finally:
            observed = self._watcher.switch_to(interrupted)
            if is_checked:
                policy = self._test.settings.policy if self._test else self._settings.policy
                where = _fixture_name(fixturedef, request)
                self._unowned += unowned(where, observed, policy, self._settings.start, request.node.path)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None]:
        test = item.stash.get(_TEST, None)
        try:
            yield
        finally:
            self._begin_teardown(test)
            if test:
                test.result = self._judged(test, test.observed.unexpected(item.path) if test.observed else [])
        # An `xfail` would take our failure for the test's own, so there pytest has to decide first.
        if test and (test.settings.is_marked or not item.get_closest_marker("xfail")):
            self._fail_on_findings(test)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_teardown(self, item: pytest.Item) -> Generator[None]:
        test, start = item.stash.get(_TEST, None), self._settings.start
        self._begin_teardown(test)  # if the set-up failed or skipped
        try:
            return (yield)
        finally:
            observed = self._watcher.switch_to(Observed(Purpose.WARMING, is_checked=False))
            if test and test.observed:
                policy = test.settings.policy
                if test.result is None:
                    self._unowned += unowned(f"the set-up of {test.name}", test.observed, policy, start, item.path)
                else:
                    self._unowned += unowned_in(f"a fork in {test.name}", test.observed.in_forks, policy, start)
                self._unowned += unowned(f"the teardown of {test.name}", observed, policy, start, item.path)
            if test:
                del item.stash[_TEST]
            self._test = None

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield  # only now does `call` hold the outcome of a unittest case
        test = item.stash.get(_TEST, None)
        # These are plain data, which pytest-xdist carries along.
        if call.when == "teardown" and self._unowned:
            vars(report)["compilecheck_unowned"], self._unowned = encode(tuple(self._unowned)), []
        if (
            call.when == "call"
            and test
            and test.result
            and (verdict := self._verdict(test, test.result, item, call, report))
        ):
            report.sections = _without_trace_records(report.sections)
            vars(report)["compilecheck"] = encode(verdict)
        return report

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self) -> None:
        self._end_gap_between_tests(Observed(Purpose.WARMING, is_checked=False))
        self.summary.add_unowned(self._unowned)

    def _end_gap_between_tests(self, following: Observed) -> None:
        observed = self._watcher.switch_to(following)
        if self._settings.checks_all:
            where = "an import or a hook, outside any test"
            self._unowned += unowned(where, observed, self._settings.policy, self._settings.start, None)

    def _begin_teardown(self, test: _Test | None) -> None:
        if test and not test.is_tearing_down:
            test.is_tearing_down = True
            self._watcher.switch_to(Observed(Purpose.TESTING, is_checked=test.observed is not None))

    def _fail_on_findings(self, test: _Test) -> None:
        if test.result:
            new = self._new(test.result, test.settings.policy)
            if test.settings.policy.outcome(new.findings) is Outcome.FINDINGS:
                raise _carrying(pytest.fail.Exception(self._text(new), pytrace=False), _OURS, True)

    def _verdict(
        self, test: _Test, result: Result, item: pytest.Item, call: pytest.CallInfo[None], report: pytest.TestReport
    ) -> Verdict | None:
        """Return the test's verdict, and add its findings to pytest's report if its own outcome kept them out."""
        error = call.excinfo and call.excinfo.value
        is_ours, events = hasattr(error, _OURS), test.observed.events if test.observed else []
        if error is None and report.passed and not hasattr(report, "wasxfail"):  # its `xfail` did not apply
            failing = pytest.CallInfo.from_call(lambda: self._fail_on_findings(test), "call")
            if is_ours := failing.excinfo is not None:
                report.outcome, report.longrepr = "failed", pytest.TestReport.from_item_and_call(item, failing).longrepr
        elif report.failed and not is_ours:
            result = result if error is None else self._judged(test, events)
            if (new := self._new(result, test.settings.policy)).findings:
                report.sections.append(("compilecheck", self._text(new)))
        if (failed_assertion := getattr(error, _REPORT, None)) is not None:
            test.asserted.append(failed_assertion)
        if not (test.observed or test.asserted):
            return None
        started = last(events, Started)
        return Verdict(
            test.name,
            (*result.findings, *(finding for asserted in test.asserted for finding in asserted.results[0].findings)),
            result.not_checked,
            test.asserted[0].environment if test.asserted else started.environment if started else {},
            result.problem,
            ran_through=error is None or is_ours,
            failed_for_findings=report.failed and (is_ours or failed_assertion is not None),
            compiled=bool(last(events, Compiled) or test.has_asserted or result.findings),
            is_marked=test.settings.is_marked,
        )

    def assertion_for(self, item: pytest.Item) -> Callable[..., "CheckReport"]:
        from ..api.checking import check_from

        if _TEST not in item.stash:  # the fixture has woken the plugin, in the middle of this test's set-up
            item.stash[_TEST] = _Test(self._name(item), ItemSettings.of(item, self._settings))
        test = item.stash[_TEST]

        def assert_compiles(*args: Any, **options: Any) -> "CheckReport":
            __tracebackhide__ = True
            report, policy = check_from(str(self._settings.start), test.settings.policy, *args, **options)
            new = dataclasses.replace(report, results=(self._new(report.result, policy),))
            test.has_asserted = True
            if new.passed:
                test.asserted.append(report)
                return new
            raise _carrying(AssertionError(new.to_text(verbose=self._verbose).rstrip()), _REPORT, report)

        return assert_compiles

    def _name(self, item: pytest.Item) -> str:
        _, separator, inner = item.nodeid.partition("::")
        return os.path.relpath(item.path, self._settings.start) + separator + inner

    def _judged(self, test: _Test, events: list[Event]) -> Result:
        return judged(test.name, events, test.settings.policy, self._settings.start, test.settings.max_recompiles)

    def _new(self, result: Result, policy: Policy) -> Result:
        baseline = self._settings.baseline
        return policy.without(result, baseline.knows) if baseline else result

    def _text(self, result: Result) -> str:
        return text.render_findings(result, verbose=self._verbose)


def _carrying(error: BaseException, name: str, value: object) -> BaseException:
    setattr(error, name, value)
    return error


def _fixture_name(fixturedef: pytest.FixtureDef[Any], request: pytest.FixtureRequest) -> str:
    """Return a fixture's name for the report. pytest makes up names for `setUpClass`, `setup_module` and the like."""
    if fixturedef.argname.startswith(("_unittest_", "_xunit_")):
        return f"the set-up of {request.node.nodeid}"
    return f"the {fixturedef.scope} fixture `{fixturedef.argname}`"


def _without_trace_records(sections: list[tuple[str, str]]) -> list[tuple[str, str]]:
    """Remove torch's structured log, which pytest 9 captures as hundreds of empty records that bury the finding."""
    cleaned = ((title, _EMPTY_RECORD.sub("", content)) for title, content in sections)
    return [(title, content) for title, content in cleaned if content]
