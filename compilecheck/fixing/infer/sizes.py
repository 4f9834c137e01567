"""Finds a formula that gives an output's size from the arguments."""

import ast
import copy
import itertools
import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from ...model.fixing import Sample

Column = tuple[int, ...]
"""A column holds one value for each sample."""
_MOST_MEASURES = 20
_BLOCKS = tuple(sorted(range(2, 257), key=lambda block: (block.bit_count() > 1, block)))
_STEPS = range(2, 9)


@dataclass(frozen=True)
class Formula:
    source: str
    values: Column
    uses: tuple[str, ...] = ()
    has_constants: bool = False
    is_sum: bool = False
    """A sum needs parentheses when it is a factor."""


def parameter_of(expression: str) -> str:
    """Return the parameter that an expression such as `parts[0]` reads."""
    return expression.partition("[")[0]


def measures(sample: Sample) -> dict[str, int]:
    """Return the integers that a fake can read, keyed by the expression for each, the most natural first."""
    shapes = {label: layout.shape for label, layout in sample.tensors.items()}
    found = {f"{label}.shape[{axis}]": size for label, shape in shapes.items() for axis, size in enumerate(shape)}
    found |= {f"{label}.shape[{-at}]": shape[-at] for label, shape in shapes.items() for at in range(1, len(shape) + 1)}
    found |= {name: int(value) for name, value in sample.settings.items() if value.lstrip("-").isdigit()}
    found |= {f"{label}.numel()": math.prod(shape) for label, shape in shapes.items()}
    for name in dict.fromkeys(parameter_of(label) for label in shapes if "[" in label):
        parts = [shape for label, shape in shapes.items() if label.startswith(f"{name}[")]
        for axis in range(min(map(len, parts))):
            found[f"sum(part.shape[{axis}] for part in {name})"] = sum(shape[axis] for shape in parts)
        found[f"sum(part.numel() for part in {name})"] = sum(map(math.prod, parts))
    return found


def columns(samples: Sequence[Sample]) -> dict[str, Column]:
    """Return a column for each measure that every sample has."""
    rows = list(map(measures, samples))
    return {name: tuple(row[name] for row in rows) for name in rows[0] if all(name in row for row in rows)}


class Solver:
    """Finds the simplest formula that fits the first `learned` samples. The others can only refute it."""

    def __init__(self, samples: Sequence[Sample], learned: int) -> None:
        self._learned = learned
        by_values: dict[Column, str] = {}
        for name, values in columns(samples).items():
            by_values.setdefault(values, name)
        self._all = [Formula(name, values, (name,)) for values, name in by_values.items()]
        self._varied = [measure for measure in self._all if len(set(measure.values)) > 1][:_MOST_MEASURES]
        self._factors = _floats(samples)

    def solve(self, wanted: Column) -> Formula | None:
        known = wanted[: self._learned]
        fitting = (formula for formula in self._formulas(known) if formula.values[: self._learned] == known)
        found = next(fitting, None)
        return found if found and found.values == wanted else None

    def ambiguous_pairs(self, formula: Formula) -> Iterator[tuple[str, str]]:
        """Yield the pairs of measures for which the samples cannot tell which one a step function takes."""
        by_name = {measure.source: measure for measure in self._varied}
        for name in formula.uses if formula.has_constants else ():
            for other in self._varied if name in by_name else ():
                if other.source not in formula.uses and other.values[0] == by_name[name].values[0]:
                    narrower = copy.copy(self)
                    kept = (by_name[used] for used in formula.uses if used != name and used in by_name)
                    narrower._varied = [other, *kept]
                    if narrower.solve(formula.values):
                        yield name, other.source

    def _formulas(self, known: Column) -> Iterator[Formula]:
        yield from self._all
        yield Formula(str(known[0]), (known[0],) * len(self._all[0].values), has_constants=known[0] > 1)
        for family in (self._varied, self._pairs(), self._blocked(known), self._triples(), self._rare()):
            yield from filter(None, (_scaled(term, known) for term in family))

    def _pairs(self) -> Iterator[Formula]:
        for template, compute, is_sum in _SYMMETRIC:
            for pair in itertools.combinations(self._varied, 2):
                yield from _combined(template, compute, pair, is_sum=is_sum)
        for template, compute, is_sum in _ORDERED:
            for pair in itertools.permutations(self._varied, 2):
                yield from _combined(template, compute, pair, is_sum=is_sum)

    def _blocked(self, known: Column) -> Iterator[Formula]:
        pairs = itertools.permutations(self._varied, 2)
        spans = (span for pair in pairs for span in _combined("{} - {}", operator.sub, pair))
        for block, term in (*itertools.product(_BLOCKS, self._varied), *itertools.product(_STEPS, spans)):
            for offset in dict.fromkeys((block - 1, 0, *(range(block) if block in _STEPS else ()))):
                grouped = f"({term.source})" if len(term.uses) > 1 else term.source
                source = f"({term.source} + {offset})" if offset else grouped
                yield Formula(
                    f"{source} // {block}", tuple((n + offset) // block for n in term.values), term.uses, True
                )
        for term in self._varied:
            for name, choose, bound in (("min", min, max(known)), ("max", max, min(known))):
                values = tuple(choose(n, bound) for n in term.values)
                yield Formula(f"torch.sym_{name}({term.source}, {bound})", values, term.uses, True)

    def _triples(self) -> Iterator[Formula]:
        for template, compute, is_sum in _OF_THREE:
            for triple in itertools.permutations(self._varied[: _MOST_MEASURES // 2], 3):
                yield from _combined(template, compute, triple, is_sum=is_sum)

    def _rare(self) -> Iterator[Formula]:
        for term in self._varied:
            yield from _combined("{0} * {0}", lambda n: n * n, [term])
            yield from _combined("{0} * ({0} + 1) // 2", lambda n: n * (n + 1) // 2, [term])
            yield from _combined("{0} * ({0} - 1) // 2", lambda n: n * (n - 1) // 2, [term])
            yield from _combined("2 ** ({0} - 1).bit_length()", lambda n: 1 << (n - 1).bit_length(), [term])
            for name, factors in self._factors.items():
                values = tuple(int(n * factor) for n, factor in zip(term.values, factors, strict=True))
                yield Formula(f"torch.sym_int({term.source} * {name})", values, term.uses)


Rule = tuple[str, Callable[..., int], bool]
_SYMMETRIC: Sequence[Rule] = (
    ("{} + {}", operator.add, True),
    ("{} * {}", operator.mul, False),
    ("torch.sym_max({}, {})", max, False),
    ("torch.sym_min({}, {})", min, False),
)
_ORDERED: Sequence[Rule] = (
    ("{} - {}", operator.sub, True),
    ("{} // {}", operator.floordiv, False),
    ("({0} + {1} - 1) // {1}", lambda a, b: (a + b - 1) // b, False),
    ("({0} + {1} - 1) // {1} * {1}", lambda a, b: (a + b - 1) // b * b, False),
    ("{} + 2 * {}", lambda a, b: a + 2 * b, True),
)
_OF_THREE: Sequence[Rule] = (
    ("{} + {} + {}", lambda a, b, c: a + b + c, True),
    ("{} * {} * {}", lambda a, b, c: a * b * c, False),
    ("{} * {} // {}", lambda a, b, c: a * b // c, False),
    ("({} - {}) // {}", lambda a, b, c: (a - b) // c, False),
    ("{} + 2 * {} - {}", lambda a, b, c: a + 2 * b - c, True),
)


def _combined(
    template: str, compute: Callable[..., int], terms: Sequence[Formula], *, is_sum: bool = False
) -> Iterator[Formula]:
    try:
        values = tuple(map(compute, *(term.values for term in terms)))
    except ZeroDivisionError:
        return
    sources = [term.source for term in terms]
    yield Formula(template.format(*sources), values, tuple(sources), is_sum=is_sum)


def _scaled(term: Formula, known: Column) -> Formula | None:
    """Return `term * factor + offset`, with the whole numbers that two samples determine, if there are any."""
    other = next((at for at in range(len(known)) if term.values[at] != term.values[0]), None)
    if other is None:
        return None
    factor, rest = divmod(known[other] - known[0], term.values[other] - term.values[0])
    offset = known[0] - factor * term.values[0]
    if rest or factor < 1:
        return None
    source = (
        term.source if factor == 1 else f"({term.source}) * {factor}" if term.is_sum else f"{term.source} * {factor}"
    )
    source += f" {'+' if offset > 0 else '-'} {abs(offset)}" if offset else ""
    values = tuple(factor * n + offset for n in term.values)
    return Formula(source, values, term.uses, term.has_constants or (factor, offset) != (1, 0))


def _floats(samples: Sequence[Sample]) -> Mapping[str, list[float]]:
    def as_float(source: str | None) -> float | None:
        try:
            value = ast.literal_eval(source or "")
        except (ValueError, SyntaxError):
            return None
        return value if isinstance(value, float) else None

    found = {name: [as_float(sample.settings.get(name)) for sample in samples] for name in samples[0].settings}
    return {name: [value or 0.0 for value in values] for name, values in found.items() if None not in values}
