from ...model.breaks import ErrorKind
from ...model.events import FrameSkipped, Skip
from ...model.report import Finding
from ..paths import location_in
from ..rule import Family, Rule, Strategy
from .kind import BreakKind
from .site import Site

RULE = Rule(
    id="other-break",
    family=Family.BREAKS,
    fallbacks=(Strategy.HOIST, Strategy.WRAP),
    summary="Dynamo stops for a reason that no other rule covers, or skips a frame without tracing it.",
    why="""
        The finding quotes Dynamo's own explanation and, where torch has one, the break's id in its registry.
        It is only a note when it follows another cause inside a function that has to be wrapped or hoisted anyway.
        The rule also names torch's own limits: `backward()`, an optimizer, `torch.autograd.grad`, the wrappers for
        distributed training, and an op that is registered on first use.
        A skipped frame runs as plain Python, and torch may not say so even under `fullgraph=True`.
    """,
    remedy="Run with `-v` for torch's error and hints. Rewrite the line, or move it out of the compiled code.",
    bad="""
        import torch

        def fn(x):
            x = x.sin()
            torch._dynamo.graph_break()
            return x.cos()
    """,
    good="""
        def fn(x):
            return x.sin().cos()
    """,
)


def _is_raise_in_backward(site: Site) -> bool:
    is_beneath = any(frame.function.endswith(".backward") and frame.owner.can_be_blamed for frame in site.found.stack)
    return is_beneath and site.found.error_kind is ErrorKind.EXCEPTION


def _describe(site: Site) -> str:
    if _is_raise_in_backward(site):
        return "raises an exception in a backward, which Dynamo traces together with the forward"
    if site.found.error_kind is ErrorKind.EXCEPTION:
        return "raises an exception when it is traced, though not when it is run"
    if site.found.error_kind is ErrorKind.NOT_ADAPTABLE:
        return "can neither be traced nor become an op"
    return "cannot be traced"


def _remedy(site: Site) -> str:
    if _is_raise_in_backward(site):
        return (
            "For inference, call the compiled code under `torch.no_grad()`, and check with --no-grad. For training, "
            "give the `autograd.Function` a backward that does not raise."
        )
    return "Rewrite this, or move it out of the compiled code. `-v` shows torch's hints."


KIND = BreakKind(RULE, describe=_describe, remedy=_remedy, matches=lambda site: True, can_be_hoisted=False)


_SKIPS = {
    Skip.DISPATCH_MODE: ("a TorchDispatchMode is active", "Call the compiled function outside the mode."),
    Skip.GENERATOR: ("it is a generator", "Compile the functions that it calls, or one that consumes it."),
    Skip.ERROR: (
        "compiling it failed, and the error was suppressed",
        "Run without `torch._dynamo.config.suppress_errors`, or give the function to `compilecheck trace`.",
    ),
}


def for_skipped_frame(skipped: FrameSkipped) -> Finding:
    name = f"`{skipped.frame.function}`" if skipped.frame else "the target"
    if skipped.switch:
        cause, remedy = f"{skipped.switch} turns Dynamo off", f"Run without {skipped.switch}."
    elif skipped.why:
        cause, remedy = _SKIPS[skipped.why]
    else:
        cause = "an earlier compile gave up on its code, it is marked to be skipped, or it is a generator"
        remedy = f"Call `torch._dynamo.reset()` first, or compile a plain function that calls {name}."
    message = f"Dynamo skips {name}, which then runs uncompiled: {cause}"
    notes = (f"The error was: {skipped.error}",) if skipped.error else ()
    return Finding(RULE.id, RULE.severity, message, remedy, location_in((), skipped.frame), notes=notes)
