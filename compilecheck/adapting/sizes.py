"""Works out how the sizes of a kernel's outputs follow those of its arguments, when these are symbolic."""

import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from .._torch.adapting.replay import Size, are_one_symbol, depends_on_values, is_symbolic

Shapes = tuple[tuple[int, ...], ...]
_VALUES_TO_CONFIRM = 3
_BLOCKS = tuple(2**power for power in range(1, 13))
_OPERATIONS: dict[str, Callable[..., Any]] = {
    "constant": lambda constant: constant,
    "plus": operator.add,
    "times": operator.mul,
    "sum": lambda constant, first, second: first + second + constant,
    "difference": lambda constant, first, second: first - second + constant,
    "product": lambda constant, *sizes: math.prod(sizes),
    "least": lambda constant, first, second: torch.sym_min(first, second),
    "most": lambda constant, first, second: torch.sym_max(first, second),
    "blocks": lambda block, size: (size + block - 1) // block,
    "whole blocks": lambda block, size: size // block,
    "padded": lambda block, size: (size + block - 1) // block * block,
}


class Formula(NamedTuple):
    """Computes a size from the sizes of the arguments, which are numbered through all tensors and then integers."""

    operation: str
    constant: int
    operands: tuple[int, ...] = ()

    def __call__(self, sizes: Sequence[Any]) -> Any:
        return _OPERATIONS[self.operation](self.constant, *[sizes[at] for at in self.operands])


Formulas = tuple[tuple[Formula | None, ...], ...]
"""There is one for each dimension of each output. `None` stands for a size that depends on values."""


class Observation(NamedTuple):
    sizes: tuple[int, ...]
    shapes: Shapes


@dataclass
class SizeGuards:
    """Limits a graph to the sizes for which the formulas were confirmed. Any other size compiles it again."""

    fixed: Sequence[int] = ()
    equal: Sequence[tuple[int, int]] = ()
    at_most: Sequence[tuple[int, int]] = ()

    def __call__(self, sizes: Sequence[Size]) -> None:
        # Dynamo guards a symbolic size whenever Python asks something about it.
        for at in self.fixed:
            int(sizes[at])
        for first, second in self.equal:
            bool(sizes[first] == sizes[second])
        for at, limit in self.at_most:
            bool(sizes[at] <= limit)


def larger_sizes(size: int) -> tuple[int, int]:
    """Return two sizes to try a kernel on, at which rounding to a block shows."""
    return 2 * size + 1, size + 67 if size > 128 else 8 * size + 259


def fit(sizes: Sequence[Size], observations: Sequence[Observation]) -> tuple[Formulas, SizeGuards]:
    """Return a formula for each output size. The first observation is the call that is being compiled."""
    example = observations[0]
    columns = [[observation.sizes[at] for observation in observations] for at in range(len(sizes))]
    symbolic = [at for at, size in enumerate(sizes) if is_symbolic(size)]
    backed = [at for at in symbolic if not depends_on_values(sizes[at])]
    fixed = [at for at in backed if len(set(columns[at])) < _VALUES_TO_CONFIRM]
    free = [at for at in symbolic if at not in fixed]
    alike = [
        found for found in observations if all(found.sizes[at] == example.sizes[at] for at in symbolic if at in fixed)
    ]

    def formula(output: int, dim: int) -> Formula | None:
        wanted = [observation.shapes[output][dim] for observation in alike]
        fitting = (
            found
            for found in _candidates(example.sizes, free, wanted[0])
            if [found(row.sizes) for row in alike] == wanted
        )
        return next(fitting, None)

    def follows_values(output: int, dim: int) -> bool:
        return len({row.shapes[output][dim] for row in observations if row.sizes == example.sizes}) > 1

    places = [(output, dim) for output, shape in enumerate(example.shapes) for dim in range(len(shape))]
    found = {place: formula(*place) for place in places if not follows_values(*place)}
    if None in found.values() and backed == symbolic:
        found, fixed = {(at, dim): Formula("constant", example.shapes[at][dim]) for at, dim in found}, backed
    formulas = tuple(
        tuple(found.get((at, dim)) for dim in range(len(shape))) for at, shape in enumerate(example.shapes)
    )
    known = list(filter(None, found.values()))
    if not known:
        return formulas, SizeGuards()

    varying = [at for at in backed if at not in fixed]
    used = {at for formula_ in known for at in formula_.operands if at in varying}
    twins = ((at, other) for at in used for other in varying if columns[at] == columns[other])
    # A count of blocks looks like a constant for as long as the sizes stay small.
    given = {size for at, size in enumerate(example.sizes) if at not in symbolic and size > 1}
    is_doubtful = any(not formula_.operands and formula_.constant not in given for formula_ in known)
    return formulas, SizeGuards(
        fixed,
        [(at, other) for at, other in twins if not are_one_symbol(sizes[at], sizes[other])],
        [(at, max(columns[at])) for at in varying if is_doubtful],
    )


def _candidates(sizes: Sequence[int], free: Sequence[int], wanted: int) -> Iterator[Formula]:
    """Yield formulas, the simplest first, whose constants are chosen to give the wanted size for the example."""
    yield from (Formula("plus", 0, (at,)) for at in free)
    yield Formula("constant", wanted)
    for at in free:
        yield Formula("plus", wanted - sizes[at], (at,))
        yield Formula("times", wanted // max(sizes[at], 1), (at,))
    for first, second in itertools.product(free, range(len(sizes))):
        yield from (Formula(operation, 0, (first, second)) for operation in ("product", "least", "most"))
    for first, second in itertools.permutations(free, 2):
        yield Formula("sum", wanted - sizes[first] - sizes[second], (first, second))
        yield Formula("difference", wanted - sizes[first] + sizes[second], (first, second))
    for operation, block, at in itertools.product(("blocks", "whole blocks", "padded"), _BLOCKS, free):
        yield Formula(operation, block, (at,))
    for pair, third in itertools.product(itertools.combinations(free, 2), range(len(sizes))):
        yield Formula("product", 0, (*pair, third))
