"""wrapper.py's chains, as targets: `chains.py:theirs_into`, `chains.py:ours_into` and so on."""

import torch
import wrapper

CASES = {
    "into": wrapper.wrapped(wrapper.into, ["y"]),
    "new": wrapper.wrapped(wrapper.new, []),
    "wide": wrapper.wrapped(wrapper.wide, ["y"]),
    "trained": wrapper.with_gradients(),
}
for case, ops in CASES.items():
    globals()[f"theirs_{case}"] = wrapper.chain(ops["torch.library.custom_op"], case)
    globals()[f"ours_{case}"] = wrapper.chain(ops["compilecheck.custom_op"], case)


def example_inputs():
    return torch.full((64,), 2.0**100, device=wrapper.DEVICE), [torch.ones(64, device=wrapper.DEVICE) for _ in range(6)]


def with_gradients():
    x, others = example_inputs()
    return x.requires_grad_(), others
