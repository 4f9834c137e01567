"""Reads the parameters of a launch function, and the op's signature that follows from them."""

import enum
import inspect
import typing
from collections.abc import Callable, Collection, Sequence
from typing import Annotated, Any, NamedTuple, TypeVar

import torch

from . import constants

T = TypeVar("T")


class Role(enum.Enum):
    TENSOR = enum.auto()
    TENSORS = enum.auto()
    """The parameter is an optional tensor, or a list of tensors."""
    SCALAR = enum.auto()
    CONSTANT = enum.auto()
    STREAM = enum.auto()
    OUTPUT = enum.auto()


Constant = Annotated[T, Role.CONSTANT]
"""`Constant[Config]` marks what a schema refuses, such as a dataclass, dict or function. Graphs specialise on it."""

Stream = Annotated[int, Role.STREAM]
"""Receives the handle of the device's current stream at each launch. Callers do not pass it."""


class Parameter(NamedTuple):
    name: str
    role: Role
    declared: inspect.Parameter

    @property
    def is_argument(self) -> bool:
        return self.role not in (Role.STREAM, Role.OUTPUT)

    @property
    def holds_tensors(self) -> bool:
        return self.role in (Role.TENSOR, Role.TENSORS)

    @property
    def is_keyword_only(self) -> bool:
        return self.declared.kind is inspect.Parameter.KEYWORD_ONLY


def read(
    launch: Callable[..., Any], op: str, takes_kernel: bool, outputs: Collection[str]
) -> tuple[list[Parameter], Any]:
    """Return the parameters after the kernel, and the return annotation."""
    try:
        signature = inspect.signature(launch)
    except ValueError:
        raise TypeError(
            f"{op}: {launch!r} has no signature. Pass it as `kernel=`, and decorate a function that launches it."
        ) from None
    declared = list(signature.parameters.values())
    scope = getattr(inspect.unwrap(launch), "__globals__", {})

    def evaluated(annotation: Any) -> Any:
        while isinstance(annotation, str):  # twice for a quoted one under `from __future__ import annotations`
            try:
                annotation = eval(annotation, scope)
            except NameError as error:
                raise TypeError(
                    f"{op}: the annotation `{annotation}` names something that is not global: {error}"
                ) from None
        return annotation

    if takes_kernel:
        if not declared or declared[0].annotation in (torch.Tensor, "Tensor", "torch.Tensor"):
            raise TypeError(f"{op}: with `build` or `kernel`, the function's first parameter receives the kernel")
        del declared[0]
    typed = [arg if arg.name in outputs else arg.replace(annotation=evaluated(arg.annotation)) for arg in declared]
    return [Parameter(arg.name, _role(arg, op, outputs), arg) for arg in typed], evaluated(signature.return_annotation)


def _role(parameter: inspect.Parameter, op: str, outputs: Collection[str]) -> Role:
    annotation = parameter.annotation
    if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
        raise TypeError(f"{op}: an op has a fixed list of arguments, so it cannot take `{parameter}`")
    if parameter.name in outputs:
        return Role.OUTPUT
    if annotation is parameter.empty:
        raise TypeError(f"{op}: the parameter `{parameter.name}` needs a type annotation")
    if marked := _marker(annotation):
        return marked
    if annotation is torch.Tensor:
        return Role.TENSOR
    if _mentions(annotation, torch.Tensor):
        return Role.TENSORS
    if not _fits_a_schema(annotation):
        raise TypeError(
            f"{op}: a schema has no type for `{parameter}`. Annotate it as `Constant[...]` if it is a setting, or as "
            "`Stream` if it is the stream."
        )
    return Role.SCALAR


def _marker(annotation: Any) -> Role | None:
    """Return the role that an annotation marks, even inside a union such as `Constant[Config] | None`."""
    if own := [marker for marker in getattr(annotation, "__metadata__", ()) if isinstance(marker, Role)]:
        return own[0]
    return next(filter(None, map(_marker, typing.get_args(annotation))), None)


def _mentions(annotation: Any, kind: type) -> bool:
    return annotation is kind or any(_mentions(inner, kind) for inner in typing.get_args(annotation))


def _fits_a_schema(annotation: Any) -> bool:
    def probe(value: Any) -> None: ...

    probe.__annotations__ = {"value": annotation, "return": None}
    try:
        torch.library.infer_schema(probe, mutates_args=())
    except (ValueError, AttributeError):  # the second from torch 2.7, as it words its refusal
        return False
    return True


def signature_of_op(op: str, parameters: Sequence[Parameter], returns: Any) -> inspect.Signature:
    """Return the op's signature, without the streams and outputs, and with a token in place of each constant."""
    kept = []
    for parameter in filter(lambda candidate: candidate.is_argument, parameters):
        declared = parameter.declared
        if declared.kind is declared.POSITIONAL_ONLY:
            declared = declared.replace(kind=inspect.Parameter.POSITIONAL_OR_KEYWORD)
        if parameter.role is Role.CONSTANT:
            declared = declared.replace(annotation=str)
            if declared.default is not declared.empty:
                record = constants.record_for(declared.default, constants.subject_of(op, parameter.name))
                declared = declared.replace(default=constants.keep(record).token)
        kept.append(declared)
    return inspect.Signature(kept, return_annotation=returns)
