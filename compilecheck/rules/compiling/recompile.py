import dataclasses
import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Sequence

from ...environment.facts import Environment
from ...environment.log import Spot, frame_at
from ...model.code import Frame
from ...model.events import Event, Guard, LimitReached, Recompiled, TargetLoaded, each, last
from ...model.report import Finding, Severity
from ..paths import location_in
from ..rule import Family, Rule, Sign, Strategy

RULE = Rule(
    id="recompile",
    family=Family.COMPILING,
    severity=Severity.WARNING,
    fallbacks=(Strategy.MAKE_SYMBOLIC,),
    summary="A value that the graph depends on keeps changing, so the function is compiled again and again.",
    why="""
        Each graph is valid only while its guards hold. Dynamo makes a changing size or integer symbolic after
        one recompile, but not when Python needs the exact value, and never a string or an object. At the
        recompile limit, 8 by default, `fullgraph=True` raises and the default mode stops compiling.

        A custom op needs the exact value of a `float`, and of an `int` that its schema does not declare as `SymInt`.
        Three recompiles for one value are a warning. Reaching the limit is an error.
    """,
    remedy="Express the work in tensor operations, pass the value as a tensor, or round it to a few fixed values.",
    bad="""
        import torch

        def fn(x):
            return torch.stack([x[start : start + 4].sum() for start in range(0, len(x), 4)])

        def example_calls():
            return [(torch.randn(4 * blocks),) for blocks in range(1, 12)]
    """,
    good="""
        import torch

        def fn(x):
            return x.reshape(-1, 4).sum(1)

        def example_calls():
            return [(torch.randn(4 * blocks),) for blocks in range(1, 12)]
    """,
)

_TOO_MANY_FOR_ONE_VALUE = 3
"""A size can normally cause two recompiles: one to become symbolic, and one for being 0 or 1."""
_MAY_BE_SHARED = "If this is a decorator's wrapper, the functions under it share one limit: see `shared-wrapper`."


def findings(events: Sequence[Event]) -> list[Finding]:
    loaded = last(events, TargetLoaded)
    definition = loaded.definition if loaded else None
    recompiles = each(events, Recompiled)
    limits = each(events, LimitReached)
    found = [_for_limit(hit, recompiles, definition) for hit in limits if not hit.sharers]
    if limits or not recompiles:
        return found[:1]
    backend = recompiles[0].backend  # the others repeat it
    guards = [event.guard for event in recompiles if event.backend == backend and not event.guard.about_kind]
    for subject, count in Counter(guard.subject for guard in guards).items():
        if count >= _TOO_MANY_FOR_ONE_VALUE:
            guard = _latest(guards, subject)
            message = f"`{subject}` keeps changing, and has caused {count} recompiles"
            location = location_in((), guard.frame or definition)
            finding = Finding(RULE.id, RULE.severity, message, _remedy(guard), location)
            found.append(_with_guards(finding, guard, guards))
    return found


def watched(events: Sequence[Event], most: int | None = None) -> list[Finding]:
    """Return a finding for each function that a watched program recompiles: an error if the total exceeds `most`."""
    limits = {hit.frame: hit for hit in each(events, LimitReached)}
    by_part: dict[tuple[Frame | None, str], list[Guard]] = defaultdict(list)
    for event in each(events, Recompiled):
        by_part[event.frame, event.part].append(event.guard)
    # What recompiles a function recompiles its remainders too, so the worst part stands for it.
    by_function = {frame: guards for (frame, _), guards in sorted(by_part.items(), key=lambda item: len(item[1]))}
    total = sum(map(len, by_function.values()))
    found = [
        dataclasses.replace(_for_limit(hit, [], None), count=len(by_function.get(frame, ())) + 1, fixable=False)
        for frame, hit in limits.items()
        if not hit.sharers
    ]
    shared = {(hit.frame.file, hit.frame.definition_line) for hit in limits.values() if hit.sharers and hit.frame}
    for frame, guards in by_function.items():
        if frame in limits or (frame and (frame.file, frame.definition_line) in shared):
            continue
        subject, count = Counter(guard.subject for guard in guards).most_common(1)[0]
        guard = _latest(guards, subject)
        unsettled = sum(failed.subject == subject and not failed.is_size_0_or_1 for failed in guards)
        keeps_changing = unsettled >= _TOO_MANY_FOR_ONE_VALUE and not guard.about_kind and most is None
        severity, notes = RULE.severity if keeps_changing else Severity.NOTE, tuple[str, ...]()
        if most is not None and total > most:
            severity, notes = Severity.ERROR, (*notes, f"max_recompiles is {most}, and there were {total} in all.")
        times = "once" if len(guards) == 1 else f"{len(guards)} times"
        mostly = "mostly " * (count < len(guards))
        message = (
            f"`{frame.function if frame else 'a function'}` was recompiled {times}, {mostly}as `{subject}` changed"
        )
        remedy = _remedy(guard) if severity is not Severity.NOTE else "A few recompiles are normal while shapes settle."
        location = location_in((), guard.frame or frame)
        finding = Finding(RULE.id, severity, message, remedy, location, count=len(guards), notes=notes)
        found.append(dataclasses.replace(_with_guards(finding, guard, guards), fixable=False))
    return found


def _for_limit(hit: LimitReached, recompiles: Sequence[Recompiled], definition: Frame | None) -> Finding:
    earlier = [] if hit.silent else [event.guard for event in recompiles if event.backend == hit.backend]
    latest = [*earlier, *filter(None, [hit.guard])]
    # Only a graph's first failing guard is known, so a flag with two values can hide the value that has many.
    guards = [*hit.all_guards, *latest]
    values = Counter(subject for subject, _ in dict.fromkeys((guard.subject, guard.text) for guard in reversed(guards)))
    guard = _latest(guards, values.most_common(1)[0][0]) if guards else None
    name = f"`{hit.frame.function}`" if hit.frame else "the target"
    cause = f"`{guard.subject}` keeps changing, so " if guard else ""
    consequence = " and then runs uncompiled, with only a line in the log" if hit.silent else ""
    finding = Finding(
        RULE.id,
        Severity.ERROR,
        f"{cause}{name} reaches the limit of {hit.limit} compiles{consequence}",
        _remedy(guard) if guard else RULE.remedy,
        location_in((), (guard and guard.frame) or hit.frame or definition),
        backend=hit.backend,
    )
    return _with_guards(finding, guard, latest if earlier else hit.all_guards) if guard else finding


def _with_guards(finding: Finding, cause: Guard, guards: Sequence[Guard]) -> Finding:
    """Add the failed guards, which `-v` shows, and the op whose schema `fix` can correct."""
    op = cause.specialized_by.op if cause.specialized_by and not cause.specialized_by.is_float else None
    return dataclasses.replace(
        finding,
        notes=(*_notes(cause), *finding.notes),
        torch_error="\n".join(f"guard {number} failed: {guard.text}" for number, guard in enumerate(guards, 1)),
        op=op,
        fixable=op is not None,
    )


def _latest(guards: Sequence[Guard], subject: str) -> Guard:
    return next(guard for guard in reversed(guards) if guard.subject == subject)


def _notes(guard: Guard) -> tuple[str, ...]:
    return (f"The last guard to fail was `{guard.text}`.",)


def _remedy(guard: Guard) -> str:
    if (use := guard.specialized_by) and use.is_float:
        return f"An op's float is a constant of the graph. Let `{use.op}` take `{use.parameter}` as a tensor."
    if use:
        return f"An `int` in a schema is a constant of the graph. Write `SymInt {use.parameter}` in that of `{use.op}`."
    if guard.about_kind:
        return f"Give `{guard.subject}` fewer forms, or raise `torch._dynamo.config.recompile_limit`."
    if guard.subject.endswith(".__code__"):
        return _MAY_BE_SHARED
    if ".size(" in guard.subject or ".stride(" in guard.subject:
        return f"Avoid Python that needs the exact `{guard.subject}`, such as a loop over it, or pad it to a few sizes."
    return (
        f"Use `{guard.subject}` outside the compiled code, or limit it to a few values. An integer on a module is a "
        "constant of the graph, so pass it as an argument instead. A float can be a tensor."
    )


def _logged_limit(match: re.Match[str], spot: Spot, environment: Environment) -> Finding:
    details = "\n".join(itertools.islice(spot.after(), 2))
    function = re.search(r"function: '(.+)' \((.+):(\d{1,9})\)", details, re.IGNORECASE)
    reason = re.search(r"last reason: (?:\d+/\d+: )?(.*?)(?: +#|$)", details, re.IGNORECASE)
    name = f"`{function[1]}`" if function else "a function"
    is_shared = bool(reason and re.search(r"___check_obj_id|__code__", reason[1], re.IGNORECASE))
    return Finding(
        RULE.id,
        Severity.ERROR,
        f"{name} was compiled again and again, until it reached the recompile limit",
        RULE.remedy,
        location_in([frame_at(function[2], int(function[3]), function[1])]) if function else None,
        notes=(_MAY_BE_SHARED,) if is_shared else (),
        evidence=(f"the last guard to fail: {reason[1][:200]}",) if reason else (),
    )


def _logged_recompile(match: re.Match[str], spot: Spot, environment: Environment) -> Finding | None:
    """Return a finding for a logged recompile. torch lists a failed guard per graph, latest first: `- 0/2: n == 7`."""
    guard = re.search(r"- \d+/(\d{1,9}): (.*?)(?: +#|$)", "\n".join(itertools.islice(spot.after(), 2)))
    if guard is None or int(guard[1]) + 1 < _TOO_MANY_FOR_ONE_VALUE:
        return None
    return Finding(
        RULE.id,
        RULE.severity,
        f"`{match[1]}` is compiled again and again",
        RULE.remedy,
        location_in([frame_at(match[2], int(match[3]), match[1])]),
        evidence=(f"a guard that failed: {guard[2][:200]}",),
    )


SIGNS = (
    Sign("hit config.", r"torch\._dynamo hit config\.\w*(recompile|cache_size)_limit", _logged_limit),
    Sign("limithit: ", r"FailOn(Recompile|Cache)LimitHit: ", _logged_limit),
    Sign("limitexceeded: ", r"(Recompile|Cache)LimitExceeded: ", _logged_limit),
    Sign("unsupported: ", r"Unsupported: .*(recompile|cache_size).limit", _logged_limit),
    Sign("recompiling function", r"Recompiling function (\S+) in (.+):(\d{1,9})", _logged_recompile),
)
