from collections.abc import Sequence

from ...model.audit import ReplayDiffered, StreamIgnored
from ...model.events import Event, each
from ..rule import Family, Rule
from .verdict import Verdict, on_op, one_for_each_op

RULE = Rule(
    id="wrong-stream",
    family=Family.CORRECTNESS,
    summary="A custom op launches its kernel on another stream than torch's current one.",
    why="""
        On the default stream all is well, so it passes `opcheck` and every backend. A CUDA graph, as under
        `mode="reduce-overhead"`, records only its own stream: the kernel runs once and is missing from each replay.
        On any other stream it races with the work around it.

        The op is called on a side stream that is still busy, with its inputs queued behind that work. It is also
        captured in a CUDA graph and replayed on other values. Both need a GPU.
    """,
    remedy="""
        Read the stream at each launch: `torch.cuda.current_stream().cuda_stream`, or `at::cuda::getCurrentCUDAStream()`
        in C++. `jit_op` passes it to a parameter annotated as `Stream`.
    """,
    bad="""
        import torch

        @torch.library.custom_op("example::triple", mutates_args=())
        def triple(x: torch.Tensor) -> torch.Tensor:
            out = torch.empty_like(x)
            with torch.cuda.stream(torch.cuda.default_stream()):  # as <<<blocks, threads>>> does
                return torch.mul(x, 3, out=out)

        triple.register_fake(lambda x: torch.empty_like(x))

        def fn(x):
            return triple(x)

        def example_inputs():
            return (torch.randn(8, 8, device="cuda"),)
    """,
    good="""
        import torch

        @torch.library.custom_op("example::triple", mutates_args=())
        def triple(x: torch.Tensor) -> torch.Tensor:
            out = torch.empty_like(x)
            return torch.mul(x, 3, out=out)

        triple.register_fake(lambda x: torch.empty_like(x))

        def fn(x):
            return triple(x)

        def example_inputs():
            return (torch.randn(8, 8, device="cuda"),)
    """,
)

_SCRIPT = """
args, late = arguments(), arguments()
expected = [tensor.clone() for tensor in tensors_in([op(**args), args])]
values = tensors_in(arguments())
floats = [(tensor.data, value) for tensor, value in zip(tensors_in(late), values) if tensor.is_floating_point()]
with torch.cuda.stream(torch.cuda.Stream()), torch.no_grad():
    for cycles in (0, 200_000_000):  # the first round only warms up
        for tensor, _ in floats:
            tensor.zero_()
        torch.cuda.synchronize()
        torch.cuda._sleep(cycles)
        for tensor, value in floats:
            tensor.copy_(value)
        actual = tensors_in([op(**late), late])
        torch.cuda.synchronize()
assert_same(actual, expected)
"""


def verdicts(events: Sequence[Event]) -> list[Verdict]:
    replayed = {event.call.op.name for event in each(events, ReplayDiffered)}
    return one_for_each_op(_verdict(event, event.call.op.name in replayed) for event in each(events, StreamIgnored))


def _verdict(seen: StreamIgnored, fails_in_graph: bool) -> Verdict:
    replay = " A CUDA graph replays it wrongly too." if fails_in_graph else ""
    return on_op(
        RULE,
        seen.call,
        problem="does not launch on the current stream",
        observed=f"On a busy side stream it ran before its inputs were ready: in {seen.output}, {seen.detail}.{replay}",
        remedy="Pass `torch.cuda.current_stream().cuda_stream` to each launch; in C++, "
        "`at::cuda::getCurrentCUDAStream()`.",
        script=_SCRIPT,
    )
