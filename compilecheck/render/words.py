"""Builds the phrases that the report formats share."""

import shlex
from collections import Counter
from collections.abc import Iterator, Sequence

from ..model.phrases import amount_of_memory, counted, duration, first_few
from ..model.report import (
    Adapted,
    BackendResult,
    BaselineUse,
    Bench,
    Boundary,
    Change,
    Finding,
    Fix,
    Inputs,
    Location,
    Mechanism,
    Obstacle,
    Outcome,
    Pace,
    Report,
    Result,
    Severity,
    Status,
    Timing,
)
from . import survey_table

_CHANGES = {
    Change.WRAP: "Wrap `{}` in a custom op",
    Change.WRAP_PART: "Wrap the launch in `{}` in a custom op",
    Change.HOIST: "Hoist `{}` out of the compiled code",
    Change.HOIST_PART: "Hoist the set-up out of `{}`",
}
_MECHANISMS = {
    Mechanism.NO_GRADIENT: "one op, with no gradient",
    Mechanism.SPLIT: "one op for the forward and one for the backward",
    Mechanism.KEPT_GRAPH: "one op that keeps its own autograd graph",
}
_OBSTACLES = {
    Obstacle.ON_THE_CPU: "it has tensors on the CPU",
    Obstacle.WAITS_FOR_THE_GPU: "it waits for a value from the GPU",
    Obstacle.RANDOM_ON_THE_HOST: "it draws random numbers on the host",
    Obstacle.SYMBOLIC_SIZES: "its sizes are symbolic. Compile with `dynamic=False`",
    Obstacle.PYTHON_STATE: "its backward needs Python objects that its forward makes",
}
_MOST_KERNELS = 4


def adapted(kernel: Adapted) -> str:
    obstacle = kernel.rules_out_cuda_graphs
    graphs = f"It rules out CUDA graphs, since {_OBSTACLES[obstacle]}" if obstacle else "It suits CUDA graphs"
    return f"`{kernel.kernel}` is {_MECHANISMS[kernel.mechanism]}. {graphs}."


def inner_causes(finding: Finding, *, verbose: bool) -> Iterator[str]:
    """Yield each graph break beneath a call into a library or, unless `verbose`, one sentence about them."""
    if verbose:
        for cause in finding.causes:
            place = f" ({cause.location.file}:{cause.location.line})" if cause.location else ""
            yield f"{cause.rule}: {cause.message}{place}"
    elif len(finding.causes) > 1:
        kernels = first_few(list(dict.fromkeys(f"`{cause.kernel}`" for cause in finding.causes)), _MOST_KERNELS)
        yield f"The graph breaks in {len(finding.causes)} places, in {kernels}. -v lists them."


def change(boundary: Boundary) -> str:
    return _CHANGES[boundary.action].format(boundary.function)


def source_of(inputs: Inputs) -> str:
    more = f", the first of {inputs.calls} calls" if inputs.calls > 1 else ""
    more += ", under no_grad" * inputs.no_grad + f", under autocast to {inputs.autocast}" * bool(inputs.autocast)
    source = "recorded" if inputs.source == "--from" else f"from {inputs.source}"
    return f"{'guessed from the signature' if inputs.guessed else source}{more}"


def remark(run: BackendResult) -> str:
    if run.reason or run.seconds is None:
        return run.reason or ""
    if run.graphs is None:
        return f"{run.seconds:.1f} s"
    passes = "forward and backward" if run.backward else "forward"
    verdict = f"{'match' if run.backward else 'matches'} uncompiled" if run.compared else "not all compared"
    return f"{counted(run.graphs, 'graph')}, {passes} {verdict}, {run.seconds:.1f} s"


def tally(report: Report) -> str:
    severities = Counter(finding.severity for result in report.results for finding in result.findings)
    counts = ", ".join(counted(severities[severity], severity.value) for severity in Severity if severities[severity])
    if report.command == "explain":
        return counts or (
            "Nothing to show" if any("ignored" in note for note in report.results[0].notes) else "Nothing recognised"
        )
    if report.command == "fix" and (made := report.results[0].fix):
        return _verdict_on(made, report.results[0].outcome)
    if report.command == "bench" and (timed := report.results[0].bench):
        return _verdict_on_speed(timed) + (f": {counts}" if counts else "")
    if report.survey:
        return _verdict_on_package(report) + (f": {counts}" if counts else "")
    if report.command == "pytest":  # whether the run passed is for pytest to say
        return counts or f"No {'new ' if report.baseline else ''}findings"
    outcomes = Counter(result.outcome.exit_status for result in report.results)
    unchecked = "did not finish" if report.command == "run" else "could not be checked"
    verdicts = enumerate(("passed", "failed", unchecked))
    parts = [
        f"{outcomes[status]} {verdict}" if report.command == "trace" else verdict.capitalize()
        for status, verdict in verdicts
        if outcomes[status]
    ]
    return ", ".join(parts) + (f": {counts}" if counts else "")


def _verdict_on(made: Fix, outcome: Outcome) -> str:
    left = counted(sum(finding.severity is not Severity.NOTE for finding in made.remaining), "finding")
    if not made.diff:
        return (
            "Nothing to fix"
            if outcome is Outcome.PASS and not any(finding.cost for finding in made.remaining)
            else f"No safe change for {left}"
        )
    files = ", ".join(made.files)
    if made.written:
        return f"Fixed {files}" if made.complete else f"Changed {files}, with {left} left"
    return f"This {'fixes it' if made.complete else f'leaves {left}'}. Nothing was written; --write applies it"


def _verdict_on_package(report: Report) -> str:
    kernels = [result.kernel for result in report.results if result.kernel]
    plain = sum(kernel.compiles is Status.PASS for kernel in kernels)
    adapted = sum(kernel.with_adapt is not None and kernel.with_adapt.status is Status.PASS for kernel in kernels)
    parts = [f"{counted(len(kernels), 'kernel')} called"]
    if kernels:
        parts += (f"{plain} compiling", *[f"{adapted} more with adapt"] * bool(adapted))
    if unchecked := sum(result.problem is not None for result in report.results):
        parts.append(f"{unchecked} not checked")
    if unaudited := sum(map(survey_table.is_unaudited, report.results)):
        parts.append(f"{unaudited} not audited")
    return ", ".join(parts)


def _verdict_on_speed(timed: Bench) -> str:
    compared = ((way, timing) for way, timing in timed.timings.items() if timing.pace)
    way, best = min(compared, key=lambda pair: pair[1].median)
    if best.pace is not Pace.SAME:
        return f"{pace(best)} under {way}"
    return "Too noisy to tell" if any(map(_is_noisy, timed.timings.values())) else "Compiling makes no difference"


def _is_noisy(timing: Timing) -> bool:
    return timing.high > 2 * timing.low


def pace(timing: Timing) -> str:
    if timing.pace is None or timing.speedup is None:
        return ""
    if timing.pace is Pace.SAME:
        return "no difference"
    return f"{max(timing.speedup, 1 / timing.speedup):.2f}x {timing.pace.value}"


def setting(timed: Bench) -> str:
    return f"{'forward and backward' if timed.backward else 'forward'} on {timed.device}; {timed.rounds} rounds"


def timing_table(timed: Bench) -> list[tuple[str, ...]]:
    """Return the rows of the timing table, the heading first."""
    rows: list[tuple[str, ...]] = [
        ("run", "median", "middle half", "change", "peak memory", "compile", "pays off after")
    ]
    for way, timing in timed.timings.items():
        memory = "" if timing.peak_bytes is None else amount_of_memory(timing.peak_bytes)
        compiling = "" if timing.compile_seconds is None else f"{timing.compile_seconds:.1f} s"
        pays_off = (
            counted(timing.pays_off_after, "call") if timing.pays_off_after else "never" * (timing.pace is Pace.SLOWER)
        )
        low, high = duration(timing.low), duration(timing.high)
        spread = f"{low.removesuffix(high[high.index(' ') :])} to {high}"
        rows.append((way, duration(timing.median), spread, pace(timing), memory, compiling, pays_off))
    return rows


def shares(timed: Bench, *, verbose: bool = False) -> str | None:
    """Return where the time of a compiled call goes. Unless `verbose`, that is said only if compiling gains nothing."""
    if not timed.shares or (not verbose and any(timing.pace is Pace.FASTER for timing in timed.timings.values())):
        return None
    parts = ", ".join(f"{share:.0%} in `{op}`" for op, share in timed.shares.items())
    return f"{parts}, and {max(1 - sum(timed.shares.values()), 0):.0%} in generated code, Python and smaller ops"


def fixable(report: Report) -> str | None:
    """Return a sentence with the `fix` command to run next, if any finding is fixable."""
    results = [result for result in report.results if any(finding.fixable for finding in result.findings)]
    if report.command not in ("trace", "bench") or not results:
        return None
    inputs = results[0].inputs
    same = " with the same inputs" if inputs and inputs.source.startswith("-") else ""
    command = f"compilecheck fix {shlex.quote(results[0].target)}{' --cost' * (report.command == 'bench')}"
    command += " --no-grad" * bool(inputs and inputs.no_grad)
    command += f" --autocast {inputs.autocast}" if inputs and inputs.autocast else ""
    return f"For a proved change to what is marked fixable, run `{command}`{same}."


def frequency(finding: Finding) -> str:
    """Return how often the finding occurred, except for a recompile, whose message has its own count."""
    return f"{finding.count:,} times" if finding.count > 1 and finding.rule != "recompile" else ""


def ranks(numbers: Sequence[int]) -> str:
    is_a_range = len(numbers) > 3 and numbers[-1] - numbers[0] == len(numbers) - 1
    return f"{numbers[0]} to {numbers[-1]}" if is_a_range else ", ".join(map(str, numbers))


def baseline(use: BaselineUse | None) -> Iterator[str]:
    if use is None:
        return
    if use.updated:
        yield f"`{use.file}` is up to date: {use.added} added, {len(use.stale)} removed."
        return
    if use.known:
        yield f"{counted(use.known, 'finding')} in `{use.file}` {'is' if use.known == 1 else 'are'} not shown."
    for entry in use.stale:
        place = f" in `{entry.function}` ({entry.file})" if entry.file else ""
        yield f"no longer occurs: {entry.rule}{place}: `{entry.code}`"
    if use.stale:
        yield f"Updating the baseline removes {'it' if len(use.stale) == 1 else 'them'}."


def versions(report: Report) -> str:
    names = {"torch": "torch", "python": "Python"}
    return ", ".join(f"{name} {report.environment[key]}" for key, name in names.items() if key in report.environment)


def listed_backends(result: Result) -> dict[str, BackendResult]:
    """Return the backends to list, leaving out those that the timing table already shows."""
    return {name: run for name, run in result.backends.items() if not (result.bench and name in result.bench.timings)}


def through(result: Result) -> str | None:
    """Return the function whose calls were checked, if that is not the surveyed kernel itself."""
    function = result.kernel.called_through if result.kernel else None
    return function if function != result.target else None


def shown_findings(result: Result) -> tuple[Finding, ...]:
    """Return the findings to show: those that remain after the fix, if there is one."""
    return result.fix.remaining if result.fix else result.findings


def steps_to(location: Location | None, path: Sequence[Location]) -> list[Location]:
    """Return the call path, with the location in it."""
    if location is None:
        return list(path)
    steps = [location if (step.file, step.line) == (location.file, location.line) else step for step in path]
    return steps if location in steps else [*steps, location]
