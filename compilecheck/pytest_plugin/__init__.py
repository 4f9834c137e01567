"""Defines the hooks that every pytest run loads. The rest loads when a flag, a marker or the fixture needs it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from ..api.report import CheckReport
    from .checker import Checker
    from .watcher import Watcher

_CHECKER = "compilecheck-checker"
_WATCHER: pytest.StashKey[Watcher] = pytest.StashKey()


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("compilecheck", "graph breaks under torch.compile").addoption
    add("--compilecheck", action="store_true", help="Fail tests whose torch.compile calls break or hit the limit.")
    add("--compilecheck-baseline", metavar="FILE", help="Let the findings in this file pass.")
    add("--compilecheck-update-baseline", action="store_true", help="Write the findings to the baseline.")
    add("--compilecheck-output", metavar="FILE", help="Also write the closing report to this file.")
    add("--compilecheck-format", metavar="FORMAT", default="text", help="As compilecheck's --format.")
    parser.addini("compilecheck", "Check every test, as --compilecheck does.", type="bool", default=False)


def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """Start watching before `pytest_configure`, since a conftest.py may compile while it is imported."""
    with contextlib.suppress(ValueError, TypeError):  # `pytest_configure` reports a wrong value
        if early_config.known_args_namespace.compilecheck or early_config.getini("compilecheck"):
            _watcher(early_config)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        "compilecheck(allow=[rule ids], max_recompiles=None, enabled=True): "
        "fail the test if its torch.compile calls break the graph or recompile too often.",
    )
    given = config.option
    try:
        is_on = given.compilecheck or config.getini("compilecheck")
    except (ValueError, TypeError) as error:
        raise pytest.UsageError(f"the ini option `compilecheck` must be true or false: {error}") from None
    if is_on or given.compilecheck_baseline or given.compilecheck_update_baseline or given.compilecheck_output:
        _checker(config)
    else:
        config.pluginmanager.register(_MarkerDetector(config))


class _MarkerDetector:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        if any(item.get_closest_marker("compilecheck") for item in session.items):
            _checker(self._config)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        # The controller of pytest-xdist collects nothing, and learns of a marker only here.
        is_ours = hasattr(report, "compilecheck") or hasattr(report, "compilecheck_unowned")
        if is_ours and not self._config.pluginmanager.has_plugin(_CHECKER):
            _checker(self._config).summary.pytest_runtest_logreport(report)


@pytest.fixture
def assert_compiles(request: pytest.FixtureRequest) -> Callable[..., CheckReport]:
    """Run the checks of `compilecheck trace` on a callable, and fail on findings. Takes what `check` takes."""
    return _checker(request.config).assertion_for(request.node)


def _watcher(config: pytest.Config) -> Watcher:
    if _WATCHER not in config.stash:
        from .watcher import Watcher

        config.stash[_WATCHER] = watcher = Watcher(config.invocation_params.dir)
        config.add_cleanup(watcher.close)
    return config.stash[_WATCHER]


def _checker(config: pytest.Config) -> Checker:
    checker: Checker | None = config.pluginmanager.get_plugin(_CHECKER)
    if checker is None:
        from .checker import Checker

        checker = Checker(config, _watcher(config))
        config.pluginmanager.register(checker, _CHECKER)
        config.pluginmanager.register(checker.summary)
    return checker
