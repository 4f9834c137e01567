"""Spells names, signatures and small pieces of code as the file's author would."""

import builtins
import itertools
import keyword
import re
import unicodedata
from collections.abc import Collection, Sequence
from typing import NamedTuple

import libcst as cst

from ...model.phrases import joined
from .patch import definition
from .source import Source, each_in

_ATOMS = (cst.Name, cst.Attribute, cst.Call, cst.Subscript)
_NO_SPACE = cst.SimpleWhitespace("")


def unused_name(wanted: str, taken: Collection[str], suffix: str = "") -> str:
    numbered = (f"{wanted}{suffix}{number}" for number in itertools.count(2))
    names = itertools.chain((wanted, wanted + suffix), numbered)
    return next(name for name in names if not (name in taken or hasattr(builtins, name) or keyword.iskeyword(name)))


def in_ascii(name: str) -> str:
    return unicodedata.normalize("NFKD", name).encode("ascii", "ignore").decode().lstrip("0123456789")


def snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", name).lower().strip("_")


def string(text: str, source: Source) -> str:
    body = repr(text)[1:-1]
    return repr(text) if source.quote in body or "\\'" in body else f"{source.quote}{body}{source.quote}"


def strings(texts: Sequence[str], source: Source) -> str:
    return f"({', '.join(string(text, source) for text in texts)}{',' * (len(texts) == 1)})"


def bracketed(head: str, items: Sequence[str], tail: str, source: Source, depth: int = 0) -> str:
    """Format a call or a signature, on one line if that fits at `depth` levels of indentation."""
    room, joined = source.line_length - 4 * depth, ", ".join(items)
    if len(f"{head}({joined}){tail}") <= room or not items:
        return f"{head}({joined}){tail}"
    lines = [joined] if len(joined) + 4 <= room else [f"{item}," for item in items]
    return "\n".join([f"{head}(", *(f"    {line}" for line in lines), f"){tail}"])


def atom(expression: cst.BaseExpression) -> cst.BaseExpression:
    """Return the expression, in parentheses if a method call on it needs them."""
    if isinstance(expression, _ATOMS) or expression.lpar:
        return expression
    return expression.with_changes(lpar=[cst.LeftParen()], rpar=[cst.RightParen()])


def called(expression: cst.BaseExpression, method: str) -> cst.Call:
    return cst.Call(cst.Attribute(atom(expression), cst.Name(method)))


def listed(names: Sequence[str]) -> str:
    return joined([f"`{name}`" for name in names])


def check(condition: str, message: str, source: Source) -> str:
    return bracketed("torch._check", [condition, f"lambda: {string(message, source)}"], "", source, depth=1)


class Kind(NamedTuple):
    is_tensor: bool
    is_list: bool
    is_optional: bool


def kind_of(source: Source, parameter: cst.Param) -> Kind:
    words = set(re.findall(r"\w+", source.code(parameter.annotation.annotation) if parameter.annotation else ""))
    return Kind("Tensor" in words, bool(words & {"list", "List", "Sequence"}), bool(words & {"None", "Optional"}))


def returning(source: Source, function: cst.FunctionDef, annotation: str) -> cst.FunctionDef:
    """Return the function with this return annotation. Its signature is wrapped anew, unless it holds comments."""
    function = function.with_changes(returns=cst.Annotation(cst.parse_expression(annotation)))
    if each_in(function.params, cst.Comment) or each_in(function.whitespace_before_params, cst.Comment):
        return function
    parameters = _spelled(source, function.params)
    model = definition(bracketed(f"def {function.name.value}", parameters, f" -> {annotation}:", source) + " pass")
    return function.with_changes(params=model.params, whitespace_before_params=model.whitespace_before_params)


def _spelled(source: Source, parameters: cst.Parameters) -> list[str]:
    def spell(node: cst.CSTNode) -> str:
        if not isinstance(node, cst.Param):
            return "*" if isinstance(node, cst.ParamStar) else "/"
        return source.code(node.with_changes(comma=cst.MaybeSentinel.DEFAULT, whitespace_after_param=_NO_SPACE))

    return list(map(spell, parameters.children))
