"""The reading of a Triton kernel's offsets, against running the same expression on every id and lane."""

import itertools
import random

import pytest
import torch

from compilecheck._torch.triton_launches import Launch
from compilecheck.probes.audit import offsets
from compilecheck.probes.target.describe import Describer, find_roots


def expression(chooser, depth):
    if not depth:
        return chooser.choice(["row", "lane", "width", "BLOCK", "3"])
    operation = chooser.choice("++*/")
    right = chooser.choice(["width", "BLOCK"]) if operation == "/" else expression(chooser, depth - 1)
    return f"({expression(chooser, depth - 1)} {operation.replace('/', '//')} {right})"


def launch_of(load, offset, x, rows, width):
    source = f"""
        def kernel(x, width, BLOCK: "tl.constexpr"):
            row, lane = tl.program_id(0), tl.arange(0, BLOCK)
            tl.load(x + {offset})
    """
    return Launch(load(source).kernel, {"x": x, "width": width, "BLOCK": 4}, (rows,))


@pytest.mark.parametrize("seed", range(30))
def test_the_largest_offset_is_exact(load, seed):
    chooser = random.Random(seed)
    offset, rows, width = expression(chooser, 3), chooser.randint(1, 6), chooser.randint(2, 9)
    everywhere = itertools.product(range(rows), range(4))
    most = max(eval(offset, {"row": row, "lane": lane, "width": width, "BLOCK": 4}) for row, lane in everywhere)
    describer = Describer(find_roots("."))
    for length, line in ((most, 4), (most + 1, 2)):  # the load, or else the kernel's `def`
        launch = launch_of(load, offset, torch.empty(max(length, 1), device="meta"), rows, width)
        assert offsets.stray_access([launch], describer, is_store=False).line == (line if length else 2)


@pytest.mark.parametrize(
    ("offset", "is_flat"),
    [
        ("row * width + lane", False),
        ("(row * width).to(tl.int64) + lane", False),
        ("row * BLOCK + lane", True),
        ("row.to(tl.int64) * width + lane", None),
        ("tl.cast(row, tl.int64) * width + lane", None),
        ("row // 8 * width + lane", None),
    ],
)
def test_only_a_narrow_product_that_spans_the_tensor_wraps(load, offset, is_flat):
    wraps = offsets.wrapping_offset(launch_of(load, offset, torch.empty(8, 4), 8, 4), Describer(find_roots(".")))
    assert (wraps and (wraps.is_flat, wraps.smallest)) == (None if is_flat is None else (is_flat, "f32[536870913,4]"))
