from collections.abc import Sequence

from ...model.events import Differed, Event, TargetLoaded, each, last
from ...model.report import Finding
from ..paths import location_in
from ..rule import Family, Rule

RULE = Rule(
    id="wrong-result",
    family=Family.CORRECTNESS,
    summary="The compiled function's outputs, gradients or writes differ from the uncompiled function's.",
    why="""
        The compiler believes what an op declares. It drops a call whose writes are not declared, reuses memory
        that it thinks is free, and keeps any Python value that it read while tracing. None of that raises.

        Rounding is allowed for, and nothing is reported if the uncompiled function disagrees with itself.
    """,
    remedy="List every argument that an op writes in `mutates_args`, and keep `is_compiling()` branches equivalent.",
    bad="""
        import torch

        @torch.library.custom_op("example::clip_", mutates_args=())
        def clip_(x: torch.Tensor) -> None:
            x.numpy().clip(0, None, out=x.numpy())

        clip_.register_fake(lambda x: None)

        def fn(x):
            y = x * 2
            clip_(y)
            return y
    """,
    good="""
        import torch

        @torch.library.custom_op("example::clip_", mutates_args=("x",))
        def clip_(x: torch.Tensor) -> None:
            x.numpy().clip(0, None, out=x.numpy())

        def fn(x):
            y = x * 2
            clip_(y)
            return y
    """,
)

_WHERE_TO_LOOK = {
    "eager": "The captured graph itself differs. Look for an `is_compiling()` branch, or a value fixed while tracing.",
    "aot_eager": "Look for a custom op with a wrong fake, or that writes or returns an argument without declaring it.",
    "inductor": "Look for a custom op that ignores strides, reuses its output, or writes more than it declares.",
}


def findings(events: Sequence[Event]) -> list[Finding]:
    differences = each(events, Differed)
    if not differences:
        return []
    first, loaded = differences[0], last(events, TargetLoaded)
    later = " and ".join(f"`{difference.backend}`" for difference in differences[1:])
    return [
        Finding(
            RULE.id,
            RULE.severity,
            f"{first.what} is not the same under `{first.backend}` as uncompiled: {first.detail}",
            _WHERE_TO_LOOK[first.backend],
            location_in((), loaded.definition if loaded else None),
            notes=(f"It differs under {later} too.",) if later else (),
            backend=first.backend,
        )
    ]
