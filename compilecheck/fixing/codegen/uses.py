"""Reads from a function's code how it uses its values."""

import re
from collections.abc import Iterator

import libcst as cst

from ...model.fixing import Sort
from .facts import Facts
from .region import CONDITIONAL
from .source import Source, each_in, last_name, parameters_of, walk

_SAME_FOR_ANY_DTYPE = ("data_ptr", "shape", "size", "dim", "ndim", "numel", "stride", "device", "is_contiguous")
_ABOUT_DTYPES = re.compile(r"dtype|element_size|itemsize|nbytes|is_floating_point|is_complex|^type$", re.IGNORECASE)


def mentions(source: Source, scope: cst.CSTNode, expression: cst.BaseExpression) -> Iterator[cst.CSTNode]:
    """Yield each place in the scope that reads the expression."""
    code = source.code(expression)
    return (
        node
        for node in walk(scope)
        if type(node) is type(expression) and source.is_read(node) and source.code(node) == code
    )


def is_dereferenced(source: Source, node: cst.CSTNode) -> bool:
    """Return whether the code takes an attribute or an item of the value here."""
    parent = source.parent(node)
    return isinstance(parent, cst.Attribute | cst.Subscript) and parent.value is node


def is_tested_for_none(source: Source, scope: cst.CSTNode, expression: cst.BaseExpression) -> bool:
    """Return whether the scope has `expression is None`, `expression is not None` or `expression or ...`."""
    for parent in map(source.parent, mentions(source, scope, expression)):
        if isinstance(parent, cst.Comparison) and last_name(parent.comparisons[0].comparator) == "None":
            return True
        if isinstance(parent, cst.BooleanOperation) and isinstance(parent.operator, cst.Or):
            return True
    return False


def may_be_none(source: Source, facts: Facts, function: cst.FunctionDef | None, tensor: cst.BaseExpression) -> bool:
    """Return False only if the function shows that the expression is a tensor whenever it runs."""
    if _is_computed(facts, tensor):
        return False
    if function is None:
        return True
    found = mentions(source, function.body, tensor)
    if any(is_dereferenced(source, node) and not _is_conditional(source, node) for node in found):
        return False
    if not isinstance(tensor, cst.Name) or tensor.value in (param.name.value for param in parameters_of(function)):
        return True
    stores = [name for name in each_in(function, cst.Name) if name.value == tensor.value and source.is_assigned(name)]
    assignments = [source.parent(source.parent(name)) for name in stores]
    is_computed = all(isinstance(node, cst.Assign) and _is_computed(facts, node.value) for node in assignments)
    return not stores or not is_computed


def _is_computed(facts: Facts, expression: cst.BaseExpression) -> bool:
    if isinstance(expression, cst.Call):
        return Sort.TORCH in facts.sorts(expression.func)
    if isinstance(expression, cst.Subscript):
        return (seen := facts.of(expression.value)) is not None and seen.sorts == (Sort.TENSOR,)
    return isinstance(expression, cst.BinaryOperation | cst.UnaryOperation | cst.Comparison)


def _is_conditional(source: Source, node: cst.CSTNode) -> bool:
    first = next(ancestor for ancestor in source.ancestors(node) if isinstance(ancestor, CONDITIONAL))
    return not isinstance(first, cst.FunctionDef)


def is_raw_memory(source: Source, function: cst.FunctionDef, parameter: str) -> bool:
    """Return whether the function takes the tensor's address, and nothing that would tell a kernel its dtype."""
    parents = [source.parent(node) for node in mentions(source, function.body, cst.Name(parameter))]
    attributes = [parent.attr.value for parent in parents if isinstance(parent, cst.Attribute)]
    others = (parent for parent in parents if not isinstance(parent, cst.Attribute | cst.Comparison))
    is_only_measured = all(isinstance(node, cst.Arg) and last_name(source.parent(node)) == "len" for node in others)
    return "data_ptr" in attributes and set(attributes) <= set(_SAME_FOR_ANY_DTYPE) and is_only_measured


def looks_at_dtypes(source: Source, code: cst.CSTNode) -> bool:
    """Return whether the code may choose by a dtype. Passing `dtype=` to an allocation is no such choice."""
    passed = (argument for argument in each_in(code, cst.Arg) if argument.keyword and argument.keyword.value == "dtype")
    allocations = (arg for arg in passed if re.match("(new_)?(empty|zeros|ones|full)", last_name(source.parent(arg))))
    ignored = {node for argument in allocations for node in walk(argument)}
    return any(_ABOUT_DTYPES.search(name.value) for name in each_in(code, cst.Name) if name not in ignored)
