"""The comparison of nested values, held to planted faults."""

import collections
import dataclasses
import random
import types

import numpy as np
import pytest
import torch

from compilecheck.values.compare import can_compare, differences
from compilecheck.values.copying import copied
from compilecheck.values.scopes import object_scopes
from compilecheck.values.snapshots import Snapshot
from compilecheck.values.tolerance import LAST_DIGITS, Tolerance
from compilecheck.values.walk import leaves, tensors_in, walk

Pair = collections.namedtuple("Pair", "first second")
DTYPES = (
    torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.complex64, torch.int64,
    torch.uint8, torch.bool,
)  # fmt: skip


@dataclasses.dataclass(frozen=True)
class Record:
    first: object
    second: object


class Plain:
    def __init__(self, first, second):
        self.first, self.second = first, second


class Slotted:
    __slots__ = ("first", "second")

    def __init__(self, first, second):
        self.first, self.second = first, second


def in_module(first, second):
    module = torch.nn.Module()
    module.first, module.second = first, second
    return module


HOLDERS = (
    lambda *parts: list(parts),
    lambda *parts: parts,
    lambda *parts: collections.deque(parts),
    lambda first, second: {"first": first, 2: second},
    lambda first, second: types.SimpleNamespace(first=first, second=second),
    lambda first, second: collections.UserDict(first=first, second=second),
    Pair, Record, Plain, Slotted, in_module,
)  # fmt: skip


def random_tensor(dice):
    dtype, shape = dice.choice(DTYPES), [dice.randint(1, 5) for _ in range(dice.randint(0, 3))]
    generator = torch.Generator().manual_seed(dice.getrandbits(32))
    if not (dtype.is_floating_point or dtype.is_complex):
        return torch.randint(2, shape, generator=generator).to(dtype)
    digits = {1: 1, 2: 30 if dtype is torch.bfloat16 else 3}.get(dtype.itemsize, 30)
    exponents = (torch.rand(shape, generator=generator) * 2 - 1) * dice.uniform(0, digits)
    return (10**exponents * (torch.rand(shape, generator=generator) - 0.5).sign()).to(dtype)


def nested(dice, tensors, depth):
    if not depth or dice.random() < 0.2:
        tensors.append(random_tensor(dice))
        return tensors[-1]
    return dice.choice(HOLDERS)(nested(dice, tensors, depth - 1), nested(dice, tensors, depth - 1))


def flat(value):
    return tensors_in(value, "value", object_scopes)


@pytest.mark.parametrize("seed", range(200))
def test_one_wrong_element_is_found_wherever_it_is(seed):
    tensors = []
    expected, actual = nested(random.Random(seed), [], 4), nested(random.Random(seed), tensors, 4)
    assert differences(flat(expected), flat(actual), LAST_DIGITS) == []
    dice = random.Random(-seed)
    wrong = dice.choice(tensors)
    index = tuple(map(dice.randrange, wrong.shape))
    if wrong.is_floating_point() or wrong.is_complex():
        wrong[index] = wrong[index].item() * {1: 0.7, 2: 0.97}.get(wrong.itemsize, 0.9999)
    else:
        wrong[index] = not wrong[index]
    (found,) = differences(flat(expected), flat(actual), LAST_DIGITS)
    assert (flat(actual)[found.what] is wrong, found.elements) == (True, 1)
    assert not index or f"at {list(index)}" in found.detail


@pytest.mark.parametrize("mask", [-1e4, -1e9, torch.finfo(torch.float32).min, -torch.inf])
@pytest.mark.parametrize("scale", [1e-6, 1.0])
def test_an_estimated_tolerance_is_set_neither_by_a_mask_nor_by_a_least_scale(mask, scale):
    expected = torch.tensor([mask, mask, mask, scale, 2 * scale])
    tolerance = Tolerance.estimated(dtypes=[torch.float32]).loosened()
    for factor, is_wrong in ((1.01, True), (1 + 1e-5, False)):
        actual = expected * torch.tensor([1, 1, 1, factor, 1])
        assert bool(differences({"y": expected}, {"y": actual}, tolerance)) is is_wrong


@pytest.mark.parametrize(
    ("expected", "actual"),
    [
        (1e-9, 2e-9),
        (10**30, 10**30 + 1),
        ("a", "b"),
        (None, torch.ones(1)),
        (torch.float16, torch.bfloat16),
        (np.ones(2), np.zeros(2)),
        ({1}, {2}),
        (torch.tensor(torch.inf), torch.tensor(1.0)),
        (torch.tensor(torch.nan), torch.tensor(1.0)),
        (torch.eye(2).to_sparse(), torch.ones(2, 2).to_sparse()),
    ],
)
def test_other_leaves(expected, actual):
    assert can_compare(expected)
    assert len(differences({"y": expected}, {"y": actual}, LAST_DIGITS)) == 1


@pytest.mark.parametrize("value", [object(), iter([]), lambda: 1, np.array(["a", "b"]), {object()}])
def test_a_leaf_without_readable_content_is_known_as_such(value):
    assert not can_compare(value)


def test_a_copy_keeps_classes_cycles_and_what_occurs_twice():
    x = torch.ones(2)
    value = collections.OrderedDict(pair=Pair(x, x[:1]), record=Record(x, 1), size=x.shape)
    value["itself"] = value
    twin = copied(value)
    twin["pair"].first.zero_()
    assert (type(twin), twin["itself"] is twin, twin["size"]) == (collections.OrderedDict, True, x.shape)
    assert (twin["record"].first is twin["pair"].first, twin["pair"].second.item(), x.sum().item()) == (True, 0, 2)


def test_a_walk_has_no_limit_on_depth_and_says_where_it_is_cut():
    deep = [1]
    for _ in range(2000):
        deep = [deep]
    assert [value for _, value in leaves(deep)] == [1]
    nodes = walk([("y", {"long": [0] * 100, "short": [0]})], most_parts=50)
    assert [node.label for node in nodes if node.is_cut] == ["y['long']"]


def test_a_snapshot_puts_back_bindings_and_values():
    layer, array = torch.nn.BatchNorm1d(1), np.zeros(2)
    state = Slotted([layer], Plain({"array": array}, 1))
    mean, snapshot = layer.running_mean, Snapshot(walk([("state", state)], object_scopes))
    mean.add_(1)
    array += 1
    layer.running_mean, layer.extra, state.second.second = torch.ones(1), 1, 2
    state.first.append(None)
    del state.second.first["array"]
    assert (len(snapshot.changes()), len(snapshot.written())) == (5, 2)
    snapshot.restore()
    assert (snapshot.changes(), layer.running_mean is mean, mean.item(), array.sum()) == ([], True, 0, 0)
