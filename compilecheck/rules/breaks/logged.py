"""Recognises graph breaks in a log.

A log has no live callee, only Dynamo's words and a stack. The names in those are looked up in the same tables as
for `trace`; what they do not prove stays `other-break`.
"""

import functools
import itertools
import re
from collections.abc import Sequence

from ...environment.facts import Environment
from ...environment.log import Spot, frames_in
from ...model.code import Frame, Owner
from ...model.report import Finding, Severity
from ..paths import call_path, location_in
from ..rule import Sign
from . import (
    compiler_disable,
    ctypes_,
    data_dependent,
    data_pointer,
    lock,
    missing_fake,
    native_call,
    needs_gpu,
    other_break,
    side_effect,
)
from .classify import KINDS, by_name
from .findings import ADVICE
from .kind import BreakKind
from .site import is_standard

_BY_NAME = {name.lower(): kind for kind in KINDS for name in (*kind.calls, *kind.handles)}
_CERTAIN = (
    (compiler_disable.KIND, r"torch\.(compiler|_dynamo)\.disable"),
    (
        missing_fake.KIND,
        r"no fake impl|unsupportedoperatorexception|does not support running with fake|with meta tensors",
    ),
    (
        data_dependent.KIND,
        r"data.?dependent|tensor\.(item|tolist)\b|dynamic (control flow|shape operator)|generic_jump",
    ),
    (data_pointer.KIND, r"cannot access data pointer"),
)
_LIKELY = (
    (ctypes_.KIND, r"\b_funcptr\b|cfunctiontype|_simplecdata|pycsimpletype|pycstructtype|_cdatabase"),
    (lock.KIND, r"(class|enter a) `r?lock`|variable\(r?lock\)"),
    (side_effect.KIND, r"\blogger\b.* not supported|builtinvariable\(print\)|builtin: print"),
    (native_call.KIND, r"cpudispatcher|cudadispatcher|rawkernel|elementwisekernel|pycapsule|pybind11_|nb_func"),
    (data_pointer.KIND, r"`data_ptr`|\.data_ptr\.?`|dataptrvariable"),
)
_CALLEE = re.compile(
    r"module: ([\w.]+), qualname: ([\w.]+)|(?:trace the|unsupported) builtin `?([\w.]+)\.(\w+)"
    r"|builtin operator `()(\w+)`|variable\(<class '([\w.]+)\.(\w+)'>\) __new__"
)
_ACCOUNT = re.compile(r"\s*(explanation|developer debug context|(graph break )?reason):")
_STACK_STARTS = re.compile(r"from user code|user code traceback")
_ENDS = re.compile(
    r"set torchdynamo_verbose|set torch_logs|^\s*traceback \(most|graph break in user|unsupported: |warning: "
)
_LINES_READ = 300
_NOT_A_BREAK = re.compile(r"recompile.limit|cache.size.limit|torchruntimeerror")


def _read(severity: Severity, match: re.Match[str], spot: Spot, environment: Environment) -> Finding | None:
    lines = list(itertools.takewhile(lambda line: not _ends(line), itertools.islice(spot.after(), _LINES_READ)))
    # The break's title has no label, and stands just above its explanation.
    told = [spot.line[match.start() :]]
    for line, following in itertools.pairwise([*lines, ""]):
        if _ACCOUNT.match(line.lower()) or following.strip().lower().startswith("explanation:"):
            told.append(line.strip())
    account = " ".join(told).lower()
    stack = frames_in(itertools.dropwhile(lambda line: not _STACK_STARTS.search(line.lower()), lines))
    below = list(itertools.takewhile(lambda frame: frame.owner is not Owner.USER, reversed(stack)))[::-1]
    kind, callee = _classify(account, below)
    if kind is other_break.KIND and _NOT_A_BREAK.search(account):
        return None  # the program's own exception, or the recompile limit, which has its own rule

    library = next((frame.package for frame in below if frame.owner is Owner.LIBRARY), None)
    notes = [ADVICE[library]] if library in ADVICE else []
    if kind is lock.KIND and not stack:
        notes.append("The log has no stack for it. `subprocess` and cffi both show up as a lock.")
    summary = re.sub(r"^(The|A)\b", lambda article: article[0].lower(), kind.rule.summary.removesuffix("."))
    return Finding(
        kind.rule.id,
        severity,
        f"graph break{f' at `{callee}`' if callee else ''}: {summary}",
        " ".join(kind.rule.remedy.split()) if kind is not other_break.KIND else "Follow the hints in the log.",
        location_in(stack),
        library,
        call_path=call_path(stack),
        notes=tuple(notes),
        evidence=tuple(line[:240] for line in told[1:] if line.lower().startswith("explanation"))[:1],
    )


def _ends(line: str) -> bool:
    lowered = line.lower()
    return bool(_ENDS.search(lowered)) and not _ACCOUNT.match(lowered)


def _classify(account: str, below: Sequence[Frame]) -> tuple[BreakKind, str | None]:
    if any(frame.module.startswith("triton.runtime.interpreter") for frame in below):
        return needs_gpu.KIND, None
    if kind := _by_phrase(account, _CERTAIN):
        return kind, None
    callees = [".".join(filter(None, groups)) for groups in _CALLEE.findall(account)]
    callees = [name if "." in name else f"builtins.{name}" for name in callees]
    for name in (*(f"{frame.module}.{frame.function}".lower() for frame in below), *callees):
        if kind := by_name([name], _BY_NAME):
            return kind, name.removeprefix("builtins.") if name in callees else None
    if kind := _by_phrase(account, _LIKELY):
        return kind, None
    compiled = re.search(r"(trace the|unsupported) builtin `?\w", account)
    if compiled and callees and not is_standard(callees[0]) and not callees[0].startswith(("torch.", "none.")):
        return native_call.KIND, callees[0]
    return other_break.KIND, None


def _by_phrase(account: str, table: Sequence[tuple[BreakKind, str]]) -> BreakKind | None:
    return next((kind for kind, pattern in table if re.search(pattern, account)), None)


_raised = functools.partial(_read, Severity.ERROR)
_logged = functools.partial(_read, Severity.WARNING)
"""A break that is only logged is a warning: without `fullgraph=True`, the program went on."""
SIGNS = (
    Sign("exc.unsupported", r"[\w.]*_dynamo\.exc\.Unsupported: ", _raised),
    Sign("unsupported: ", r"^\s*Unsupported: ", _raised, ("_dynamo",)),
    Sign("graph break in user code", "Graph break in user code at", _logged),
    Sign("graph break from", r"Graph break from 'Tensor\.item", _logged),
    Sign(
        "warning: ",
        r"(?<=warning: )(Dynamo does not know how to trace the|Graph break due to unsupported) builtin",
        _logged,
    ),
    Sign("data-dependent expression", r"(UserError|GuardOnDataDependentSymNode): .*data-dependent expr", _raised),
    Sign("dynamic control flow", r"UserError: Dynamic control flow", _raised),
    Sign("torchruntimeerror: ", r"TorchRuntimeError: (?=.*(fake|Failed running))", _raised),
    Sign("no fake impl", r"^\s*RuntimeError: There was no fake impl", _raised),
)
