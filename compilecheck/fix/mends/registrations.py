"""Where an op that exists already is defined."""

import re
from collections.abc import Iterator

import libcst as cst

from ..declined import Declined, Reason
from ..scene import Cause, Scene
from ..syntax.source import Source, each_in


def op_of(cause: Cause, scene: Scene) -> str:
    called = (site.op.name for site in scene.sites(cause) if site.op)
    if name := next(called, None) or cause.finding.op:
        return name
    raise Declined(Reason.UNKNOWN)


def calls_naming(op: str, scene: Scene) -> Iterator[tuple[Source, cst.Call]]:
    for source in scene.sources_mentioning(op.partition("::")[2]):
        yield from ((source, call) for call in calls_in(source, op))


def calls_in(source: Source, op: str) -> Iterator[cst.Call]:
    """Yield the calls with a string that is the op's name or its schema, with or without the namespace."""
    pattern = re.compile(rf"""(::|["']){re.escape(op.partition("::")[2])}(["']|\()""")
    for call in each_in(source.module, cst.Call):
        if any(isinstance(one.value, cst.BaseString) and pattern.search(source.code(one.value)) for one in call.args):
            yield call
