"""Kernels with random shape rules and writes: the contract is right on sizes that it never saw, or there is none."""

import builtins
import random

import pytest
import torch

from compilecheck.fixing.infer.op_spec import infer_op_spec
from compilecheck.fixing.reasons import Declined, Reason
from compilecheck.model.events import each
from compilecheck.model.fixing import CAPTURE, Sample
from compilecheck.probes.fix.samples import Capture, sample_kernel
from compilecheck.probes.target.calls import Call
from compilecheck.probes.target.describe import Describer, find_roots
from compilecheck.probes.target.subject import Subject

# `a` is m by k, and `b` is k by n.
RULES = {
    "matmul": "a @ b",
    "reduction": "a.sum({axis}, keepdim={flag})",
    "transpose": "a.T.contiguous() if {flag} else a.clone().T",
    "padding": "torch.nn.functional.pad(a, (0, -a.shape[1] % {block}))",
    "blocks": "torch.arange(-(-a.numel() // {block}), dtype=torch.int32)",
    "concatenation": "torch.cat([a.T, b, b] if {flag} else [a.T, b], 1)",
    "repetition": "b.repeat(count, 1)",
    "window": "a[:, :1].repeat(1, (a.shape[1] + 3 - count) // 2 + 1)",
    "capped": "b[:{block}].clone()",
    "cast": "a.to(torch.float64)",
    "irregular": "a.sum().repeat(sum(map(int, str(a.numel()))))",
}
READS = dict.fromkeys(RULES, "a") | {
    "matmul": "ab",
    "concatenation": "ab",
    "repetition": "b",
    "capped": "b",
    "blocks": "",
}
WRITES = ["", "", "a.mul_(2)", "b.clamp_(max=50)", "b.copy_(b.abs())", "a.nan_to_num_()"]


def generated(dice):
    chosen = dice.sample(sorted(RULES), dice.choice((1, 1, 2, 3)))
    blanks = {"axis": dice.randrange(2), "flag": dice.random() < 0.5, "block": dice.choice((3, 8, 16, 48, 128))}
    write = dice.choice(WRITES)
    results = ", ".join(f"({RULES[name].format(**blanks)})" for name in chosen)
    scope = {"torch": torch}
    exec(f"def kernel(a, b, count):\n    assert a.shape[1] == len(b)\n    {write}\n    return {results}", scope)
    return scope["kernel"], chosen, write[:1]


def arguments(m, k, n, count):
    return torch.rand(m, k), torch.rand(k, n), count


def contract_of(kernel, example, monkeypatch):
    monkeypatch.setattr(builtins, CAPTURE, None, raising=False)
    capture, events = Capture(None), []
    captured = getattr(builtins, CAPTURE)(kernel)
    subject = Subject(lambda *given: captured(*given), "kernel", [Call(example)], Describer(find_roots(".")))
    sample_kernel(subject, capture, 0, events.append)
    return infer_op_spec(each(events, Sample), tensors="ab", objects=(), is_told_strides=False, can_return_input=True)


def described(tensor):
    strides = [stride for stride, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1]
    return tensor.shape, tensor.dtype, strides


@pytest.fixture(autouse=True)
def one_thread():
    """Spinning threads slow the other test process down."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.mark.parametrize("seed", [*range(20), 64, 96, 132])  # the last three pad one side of a square
def test_the_contract_holds_on_unseen_sizes(seed, monkeypatch):
    dice = random.Random(seed)
    torch.manual_seed(seed)
    kernel, rules, written = generated(dice)
    example = arguments(*(dice.choice((4, 4, 6, 8)) for _ in "mkn"), 2)
    if "irregular" in rules:
        with pytest.raises(Declined) as raised:
            contract_of(kernel, example, monkeypatch)
        assert raised.value.reason is Reason.NO_SHAPE_RULE
        return
    contract = contract_of(kernel, example, monkeypatch)
    idle = tuple(name for name in "ab" if name != written and not any(name in READS[rule] for rule in rules))
    assert (contract.written, contract.idle) == (tuple(sorted({*written, *idle})), idle)
    for _ in range(20):
        a, b, count = arguments(*(dice.randrange(1, 400) for _ in "mkn"), dice.randrange(1, 4))
        scope = {"torch": torch, "a": a.to("meta"), "b": b.to("meta"), "count": count}
        assert all(eval(assumption, scope) for assumption in contract.fake.assumptions)
        real = kernel(a, b, count)
        promised = [eval(source, scope) for source in contract.fake.result]
        assert list(map(described, promised)) == list(map(described, real if isinstance(real, tuple) else [real]))
