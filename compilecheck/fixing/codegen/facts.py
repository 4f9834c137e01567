"""Records what the expressions of some functions evaluate to, in a real run of an instrumented copy."""

import functools
import itertools
from collections.abc import Iterable, Iterator

import libcst as cst

from ...model.fixing import NOTICE, Evaluated, Sort
from .patch import Patch, after_docstring, statements
from .source import Source, parameters_of

SCALARS = frozenset({Sort.BOOL, Sort.INT, Sort.FLOAT, Sort.STR, Sort.DTYPE, Sort.DEVICE, Sort.NONE})
_COMPUTED = (
    cst.Call, cst.BinaryOperation, cst.UnaryOperation, cst.BooleanOperation, cst.Comparison, cst.IfExp, cst.ListComp,
    cst.DictComp, cst.Dict,
)  # fmt: skip
_UNEVALUATED = (cst.Annotation, cst.Decorator, cst.Parameters, cst.MatchPattern, cst.Import, cst.ImportFrom)


class Facts:
    """Holds the values seen at each node. For a function that is when it was called, for a parameter its arguments."""

    def __init__(self, functions: Iterable[tuple[Source, cst.CSTNode]]) -> None:
        self._sites: dict[cst.CSTNode, int] = {}
        self._seen: dict[int, Evaluated] = {}
        self._patches: dict[str, Patch] = {}
        self._numbers = itertools.count()
        for source, function in functions:
            if function not in self._sites:
                self._instrument(self._patches.setdefault(source.path, Patch(source)), function)

    @property
    def instruments(self) -> list[Patch]:
        return list(self._patches.values())

    def learn(self, seen: Iterable[Evaluated]) -> None:
        self._seen = {evaluated.site: evaluated for evaluated in seen}

    def of(self, node: cst.CSTNode | None) -> Evaluated | None:
        """Return what the node evaluated to, or `None` if it never ran."""
        return self._seen.get(self._sites.get(node, -1)) if node else None

    def sorts(self, node: cst.CSTNode | None) -> frozenset[Sort]:
        """Return the sorts of value that the node had, counting a sequence's items instead of the sequence."""
        seen = self.of(node)
        return frozenset((*seen.sorts, *seen.item_sorts)) - {Sort.SEQUENCE} if seen else frozenset()

    def has_tensors(self, node: cst.CSTNode | None) -> bool:
        return Sort.TENSOR in self.sorts(node)

    def is_scalar(self, node: cst.CSTNode | None) -> bool:
        return self.of(node) is not None and self.sorts(node) <= SCALARS

    def _instrument(self, patch: Patch, function: cst.CSTNode) -> None:
        for node in _evaluated(function):
            if node in self._sites:
                continue
            if isinstance(node, cst.FunctionDef):
                values = [(node, "None"), *((parameter, parameter.name.value) for parameter in parameters_of(node))]
                probes = "\n".join(f"{NOTICE}({self._number(site)}, {value})" for site, value in values)
                patch.replace(node, functools.partial(after_docstring, added=statements(probes)))
            elif isinstance(node, _COMPUTED) or (isinstance(node, cst.BaseExpression) and _is_read(patch.source, node)):
                patch.replace(node, functools.partial(_noticed, self._number(node)))

    def _number(self, node: cst.CSTNode) -> int:
        return self._sites.setdefault(node, next(self._numbers))


def _is_read(source: Source, node: cst.BaseExpression) -> bool:
    return isinstance(node, cst.Name | cst.Attribute | cst.Subscript | cst.Tuple | cst.List) and source.is_read(node)


def _evaluated(node: cst.CSTNode) -> Iterator[cst.CSTNode]:
    if not isinstance(node, _UNEVALUATED):
        yield node
        for child in node.children:
            yield from _evaluated(child)


def _noticed(number: int, expression: cst.BaseExpression) -> cst.BaseExpression:
    if not expression.lpar:
        expression = expression.with_changes(lpar=[cst.LeftParen()], rpar=[cst.RightParen()])
    call = cst.Call(cst.Name(NOTICE), [cst.Arg(cst.Integer(str(number))), cst.Arg(expression)])
    return call.with_changes(lpar=[cst.LeftParen()], rpar=[cst.RightParen()])
