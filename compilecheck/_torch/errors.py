"""Reads and classifies Dynamo's exceptions."""

import os
import re
import traceback
from collections.abc import Iterator

from torch._dynamo import exc
from torch._subclasses import fake_tensor
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from ..model.breaks import ErrorKind
from ..model.errors import CannotAdapt
from ..model.phrases import gist

_DATA_DEPENDENT = (
    GuardOnDataDependentSymNode,
    fake_tensor.DataDependentOutputException,
    fake_tensor.DynamicOutputShapeException,
)
_FAKE_FAILED = (exc.TorchRuntimeError, fake_tensor.UnsupportedOperatorException)
_WRONG_ARGUMENTS = "TypeError when making fake tensor call"
"""torch 2.7 has no ids for graph breaks, and only this title tells that a fake has raised `TypeError`."""
_LONGEST_TEXT = 20_000
_OUR_FRAME = re.compile(rf' *File "{re.escape(os.path.dirname(__file__))}.*\n(?:    .*\n)*')
_BY_ID = {
    "GB0034": ErrorKind.DATA_DEPENDENT,  # assertion on a tensor
    "GB0035": ErrorKind.DATA_DEPENDENT,  # branch on an object whose __bool__ is a tensor
    "GB0109": ErrorKind.DATA_DEPENDENT,  # tolist()
    "GB0124": ErrorKind.DATA_DEPENDENT,  # item()
    "GB0170": ErrorKind.DATA_DEPENDENT,  # branch
    "GB0112": ErrorKind.FAKE_FAILED,  # a TypeError
    "GB0098": ErrorKind.DISABLED,
    "GB0099": ErrorKind.DISABLED,
}


def chain(error: BaseException | None) -> Iterator[BaseException]:
    """Yield the exception and those it was raised from."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


def break_id(error: BaseException) -> str | None:
    """Return the graph break's id in torch's registry. torch 2.7 has no registry."""
    registry: dict[object, str] = getattr(exc, "_load_gb_type_to_gb_id_map", dict)()
    kinds = (getattr(link, "gb_type", None) for link in chain(error))
    return next((str(registry[kind]) for kind in kinds if kind in registry), None)


def error_kind(error: BaseException) -> ErrorKind:
    links = list(chain(error))
    if _refusal(error):
        return ErrorKind.NOT_ADAPTABLE
    if any(isinstance(link, _DATA_DEPENDENT) for link in links):
        return ErrorKind.DATA_DEPENDENT
    if any(isinstance(link, _FAKE_FAILED) or str(link).startswith(_WRONG_ARGUMENTS) for link in links):
        return ErrorKind.FAKE_FAILED
    if known := _BY_ID.get(break_id(error) or ""):
        return known
    if any(isinstance(link, exc.ObservedException) for link in links[:2]):
        return ErrorKind.EXCEPTION
    return ErrorKind.OTHER


def needs_capture_setting(error: BaseException) -> bool:
    """Return whether a Dynamo setting would avoid the graph break. Only the hint in Dynamo's error shows that."""
    return bool(re.search("capture_(dynamic_output_shape_ops|scalar_outputs)", str(error)))


def _refusal(error: BaseException) -> BaseException | None:
    """Return the error by which `adapt` refused. It goes by name, since the target has its own copy of the class."""
    return next((link for link in chain(error) if type(link).__name__ == CannotAdapt.__name__), None)


def explanation(error: BaseException) -> str:
    """Return Dynamo's explanation for display, without its hints and debugging context."""
    if refusal := _refusal(error):
        return str(refusal)
    links = list(chain(error))
    if error_kind(error) is ErrorKind.FAKE_FAILED and not isinstance(links[-1], exc.TorchDynamoException):
        text = f"{type(links[-1]).__name__}: {links[-1]}"
    else:
        text = str(error).partition("\nfrom user code:")[0]
    if found := re.search(r"Explanation:(.*?)(?=\n\s*(?:Hint:|Developer debug)|\n\n|\Z)", text, re.DOTALL):
        context = re.search(r"debug context: (.*)", str(error))
        text = found[1].strip() or (context[1] if context else "")
        if raised := re.search(r"debug context: (raised exception .*)", str(error)):
            text = f"Dynamo concluded that the code {raised[1]}"
    return gist(text) or f"{type(error).__name__} with no message{_raised_in(error)}"


def _raised_in(error: BaseException) -> str:
    innermost = traceback.extract_tb(error.__traceback__)[-1:]
    return "".join(f", at `{frame.line}` in {os.path.basename(frame.filename)}" for frame in innermost)


def full_text(error: BaseException) -> str:
    """Return what torch would print, without the frame of ours that the trace was entered through."""
    return _OUR_FRAME.sub("", f"{type(error).__name__}: {error}")[:_LONGEST_TEXT]


def is_from_compiler(error: BaseException) -> bool:
    return isinstance(error, exc.TorchDynamoException)


def root_cause(error: BaseException) -> BaseException:
    """Return the exception that a backend's failure wraps."""
    while isinstance(inner := getattr(error, "inner_exception", None), BaseException):
        error = inner
    return error
