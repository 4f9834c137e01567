from collections.abc import Sequence

from ...model.audit import PointerDangled
from ...model.events import Event, each
from ...model.report import Finding
from ..paths import call_path, location_in
from ..rule import Family, Rule
from .verdict import Verdict

RULE = Rule(
    id="dangling-pointer",
    family=Family.CORRECTNESS,
    summary="Without `fullgraph`, a tensor is freed at a graph break while its raw address is still in use.",
    why="""
        Python keeps a local variable until the function returns. At a break, Dynamo keeps only those that later lines
        name, and an address from `data_ptr()` keeps nothing alive. The kernel then reads or writes freed memory, which
        holds the right values often enough to pass a test.

        The tensor's memory is kept for the experiment, and overwritten at the moment when it would have been freed.
    """,
    remedy="Pass tensors into a custom op, and take their addresses there.",
    bad="""
        import ctypes
        import torch

        def fn(x):
            y = x.sin()
            out = torch.empty_like(y)
            ctypes.memmove(out.data_ptr(), y.data_ptr(), y.nbytes)
            return out
    """,
    good="""
        import ctypes
        import torch

        @torch.library.custom_op("example::copy", mutates_args=())
        def copy(y: torch.Tensor) -> torch.Tensor:
            y, out = y.contiguous(), y.new_empty(y.shape)
            ctypes.memmove(out.data_ptr(), y.data_ptr(), y.nbytes)
            return out

        copy.register_fake(lambda y: y.new_empty(y.shape))

        def fn(x):
            return copy(x.sin())
    """,
)

_SCRIPT = """
import weakref

kept, spoils, real_data_ptr = [], False, torch.Tensor.data_ptr

def on_death(storage):
    if spoils:
        storage.fill_(0xFF)
        kept.append(storage)

@torch.compiler.disable
def data_ptr(tensor):
    # The memory stays allocated, and turns to NaN at the moment when it would be freed.
    if type(tensor) is torch.Tensor:
        owner = tensor if tensor._base is None else tensor._base
        weakref.finalize(owner, torch.compiler.disable(on_death), tensor.untyped_storage())
    return real_data_ptr(tensor)

torch.Tensor.data_ptr = data_ptr
args = arguments()
expected = tensors_in(call(target, arguments()))
compiled = torch.compile(target, backend="eager")
call(compiled, arguments())
spoils = True
assert_same(tensors_in(call(compiled, args)), expected)
assert all(set(storage.tolist()) == {0xFF} for storage in kept), "freed memory was written"
"""


def verdicts(events: Sequence[Event]) -> list[Verdict]:
    by_line = {location_in(event.stack): event for event in reversed(each(events, PointerDangled))}
    return [_verdict(event) for event in reversed(by_line.values())]


def _verdict(seen: PointerDangled) -> Verdict:
    if seen.uncompiled_too:
        message = "this address is used after its tensor has been freed, even uncompiled"
        remedy = "Keep the tensor in a variable until the kernel has run, inside a custom op."
    else:
        message = "without fullgraph, this address is used after a graph break has freed its tensor"
        remedy = "Make the launch a custom op that takes the tensors, and call `data_ptr()` inside it."
    observed = (
        f"The memory of the {seen.tensor} tensor was overwritten as it was freed. That should change nothing, "
        f"but {seen.consequence}."
    )
    finding = Finding(
        RULE.id, RULE.severity, message, remedy, location_in(seen.stack),
        call_path=call_path(seen.stack), evidence=(observed,),
    )  # fmt: skip
    return Verdict(finding, _SCRIPT, (seen.inputs,))
