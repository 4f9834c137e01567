"""Gathers all that is known about a draft's causes, for the strategies to work from."""

import contextlib
import enum
import functools
import logging
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass

import libcst as cst

from ..commands.results.fixable import Project
from ..model.code import Frame
from ..model.events import BreakSeen, each, last
from ..model.fixing import Evaluated, ModulesListed, Sort
from ..model.report import Edit, Finding, Location, NotChecked, Severity
from ..model.request import ValuesTask
from ..rules.breaks.site import Site
from .codegen.facts import Facts
from .codegen.source import Source, dotted, walk
from .draft import Draft
from .reasons import Declined
from .workers import Diagnosis, DraftRunner

_TAKEN_NAMESPACES = (
    "aten", "prim", "prims", "quantized", "sparse", "inductor", "export", "profiler", "streams", "onnx",
)  # fmt: skip
_HARMLESS_BUILTINS = ("len", "int", "float", "bool", "range", "tuple", "list", "min", "max", "isinstance", "zip")

_log = logging.getLogger(__name__)


class AttemptDepth(enum.IntEnum):
    """Says how far a change got before it was declined. The one that got furthest gives the most useful reason."""

    PLANNED = 0
    STUDIED = 1
    TRIED = 2


@dataclass(frozen=True)
class Step:
    draft: Draft
    edit: Edit
    op: str | None = None
    """This names the op that the step defines, if any."""
    not_proved: tuple[NotChecked, ...] = ()
    is_last_resort: bool = False
    """If it fails too, the reason why an earlier step failed is the more useful one."""


@dataclass(frozen=True)
class Place:
    """Identifies a line on the call path to a cause."""

    source: Source
    location: Location
    statement: cst.BaseStatement

    @property
    def function(self) -> cst.FunctionDef | None:
        return self.source.function_of(self.statement)

    @property
    def is_generic(self) -> bool:
        """Return whether the line is in a launcher or a decorator, which other code goes through as well."""
        function = self.function
        return function is not None and (function.name.value == "__call__" or bool(self.source.function_of(function)))

    @functools.cached_property
    def expressions(self) -> list[cst.BaseExpression]:
        """Return the statement's expressions that cover this line, except those in its nested blocks."""
        source = self.source
        blocks = [node for node in walk(self.statement) if isinstance(node, cst.IndentedBlock)]
        nested = {node for block in blocks for node in walk(block)}
        own = (node for node in walk(self.statement) if isinstance(node, cst.BaseExpression) and node not in nested)
        return [node for node in own if source.covers(node, self.location.line)]


@dataclass(frozen=True)
class Cause:
    finding: Finding
    places: tuple[Place, ...]
    """The outermost place comes first."""


class FixContext:
    def __init__(self, diagnosis: Diagnosis, runner: DraftRunner, *, plain: bool) -> None:
        self.draft, self.events, self.runner, self.plain = diagnosis.draft, diagnosis.events, runner, plain
        self._findings = [finding for finding in diagnosis.result.findings if finding.severity is not Severity.NOTE]
        self._project = project = Project(self.events)
        imported = listed_modules.modules if (listed_modules := last(self.events, ModulesListed)) else {}
        self._modules = {project.path_of(file): name for file, name in imported.items() if project.holds(file)}
        self.reasons: list[tuple[AttemptDepth, Declined]] = []

    @contextlib.contextmanager
    def attempt(self, depth: AttemptDepth = AttemptDepth.PLANNED) -> Iterator[None]:
        try:
            yield
        except Declined as declined:
            _log.debug("An edit is declined: %s", declined)
            self.reasons.append((depth, declined))

    def cause(self, finding: Finding) -> Cause:
        return Cause(finding, tuple(filter(None, map(self._place, self._project.lines_to(finding)))))

    @functools.cached_property
    def causes(self) -> list[Cause]:
        causes = []
        for finding in self._findings:
            with contextlib.suppress(Declined):
                causes.append(self.cause(finding))
        return causes

    def _place(self, location: Location) -> Place | None:
        source = self.draft.source(self._project.path_of(location.file))
        statement = source.statement_at(location.line)
        return Place(source, location, statement) if statement else None

    def definition(self, frame: Frame | None) -> tuple[Source, cst.BaseStatement] | None:
        """Return the statement at a function's first line, if its file can be edited."""
        place = self._place(Location.of(frame)) if frame and self._project.holds(frame.file) else None
        return (place.source, place.statement) if place else None

    def sites(self, cause: Cause) -> Iterator[Site]:
        """Yield the graph breaks behind a finding."""
        location = cause.places[-1].location
        sites = (Site(event.found) for event in each(self.events, BreakSeen))
        line = location.file, location.line
        return (site for site in sites if site.frame and (site.frame.file, site.frame.line) == line)

    def sources_mentioning(self, word: str) -> Iterator[Source]:
        for path in self._modules:
            if word.encode() in self.draft.content(path):
                with contextlib.suppress(Declined):
                    yield self.draft.source(path)

    @functools.cached_property
    def facts(self) -> Facts:
        places = [place for cause in self.causes for place in cause.places]
        outermost = ((place.source, _outermost_code(place)) for place in places)
        facts = Facts(sorted(outermost, key=lambda pair: not isinstance(pair[1], cst.FunctionDef)))
        facts.learn(each(self.runner.run_task(self.draft.patched(*facts.instruments), ValuesTask()), Evaluated))
        return facts

    def break_nodes(self, place: Place) -> list[cst.BaseExpression]:
        """Return the expressions on the line that lead to the cause. Without columns, return its non-torch calls."""
        location, span = place.location, place.source.span
        columns = (location.column or 0) - 1, (location.end_column or 0) - 1
        exact = [node for node in place.expressions if (span(node).start.column, span(node).end.column) == columns]
        calls: list[cst.BaseExpression] = [
            node for node in place.expressions if isinstance(node, cst.Call) and self._is_foreign(node)
        ]
        return exact[:1] or [call for call in calls if span(call).start.column == columns[0]][:1] or calls

    def _is_foreign(self, call: cst.Call) -> bool:
        return Sort.TORCH not in self.facts.sorts(call.func) and dotted(call.func) not in _HARMLESS_BUILTINS

    def namespace(self, source: Source) -> str:
        """Return an op namespace made from the module's name, so that no two files define the same op."""
        name = self._modules.get(source.path) or os.path.splitext(os.path.basename(source.path))[0]
        name = re.sub(r"[^A-Za-z0-9]+", "_", name.replace("_target_", "")).strip("_")
        return name if re.match("[A-Za-z]", name) and name not in _TAKEN_NAMESPACES else f"kernels_{name}".rstrip("_")


def _outermost_code(place: Place) -> cst.CSTNode:
    functions = [node for node in place.source.ancestors(place.statement) if isinstance(node, cst.FunctionDef)]
    return functions[-1] if functions else place.statement
