"""Reading and rewriting a function's parameters."""

import re
from typing import NamedTuple

import libcst as cst

from .patch import definition
from .source import Source, each_in
from .spelling import bracketed

_NO_SPACE = cst.SimpleWhitespace("")


class Kind(NamedTuple):
    is_tensor: bool
    is_list: bool
    is_optional: bool


def kind_of(source: Source, parameter: cst.Param) -> Kind:
    words = set(re.findall(r"\w+", source.code(parameter.annotation.annotation) if parameter.annotation else ""))
    return Kind("Tensor" in words, bool(words & {"list", "List", "Sequence"}), bool(words & {"None", "Optional"}))


def returning(source: Source, function: cst.FunctionDef, annotation: str) -> cst.FunctionDef:
    """With its signature wrapped anew, unless that holds comments."""
    function = function.with_changes(returns=cst.Annotation(cst.parse_expression(annotation)))
    if each_in(function.params, cst.Comment) or each_in(function.whitespace_before_params, cst.Comment):
        return function
    parameters = _spelled(source, function.params)
    model = definition(bracketed(f"def {function.name.value}", parameters, f" -> {annotation}:", source) + " pass")
    return function.with_changes(params=model.params, whitespace_before_params=model.whitespace_before_params)


def _spelled(source: Source, parameters: cst.Parameters) -> list[str]:
    def spell(one: cst.CSTNode) -> str:
        if not isinstance(one, cst.Param):
            return "*" if isinstance(one, cst.ParamStar) else "/"
        return source.code(one.with_changes(comma=cst.MaybeSentinel.DEFAULT, whitespace_after_param=_NO_SPACE))

    return list(map(spell, parameters.children))
