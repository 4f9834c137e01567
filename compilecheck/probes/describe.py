"""Live frames, objects and exceptions as the model's plain data."""

import _collections_abc
import builtins
import dataclasses
import functools
import inspect
import itertools
import linecache
import os
import site
import sys
import sysconfig
import traceback
import types
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from .._torch import custom_ops
from .._torch.operands import UNAVAILABLE, Operand
from .._torch.watch import TracedBreak, TracedFrame
from ..model.breaks import Break, Footing, Operation, Role, Value
from ..model.code import LONGEST_SOURCE_LINE, Frame, Owner, Roots, is_inside
from ..model.events import Failure
from . import source

_LONGEST_MESSAGE = 4000
_DEEPEST_STACK = 100
_LOWEST_ADDRESS = 2**24
_BUILT_IN_TYPES = {
    kind
    for module in (builtins, types, _collections_abc)
    for kind in vars(module).values()
    if isinstance(kind, type)
}
_IMMUTABLE_TYPE = 1 << 8
"""`Py_TPFLAGS_IMMUTABLETYPE`, which only classes defined in C have."""


class Place(NamedTuple):
    code: types.CodeType
    module: str
    line: int
    span: source.Span | None = None

    @classmethod
    def of(cls, frame: types.FrameType, offset: int | None = None, line: int | None = None) -> "Place":
        code, span = frame.f_code, None
        if sys.version_info >= (3, 11):
            index = max(frame.f_lasti if offset is None else offset, 0) // 2
            span = next(itertools.islice(code.co_positions(), index, None), None)
        module = str(frame.f_globals.get("__name__", ""))
        whole: Any = span if span and None not in span else None
        return cls(code, module, line or frame.f_lineno or code.co_firstlineno, whole)


def find_roots(start: str) -> Roots:
    holds_packages = (path for path in sys.path if _holds_distributions(path) and not is_inside(start, path))
    installed = {*site.getsitepackages(), site.getusersitepackages(), *holds_packages}
    return Roots(
        start=start,
        torch=os.path.dirname(torch.__file__),
        checker=os.path.dirname(os.path.dirname(__file__)),
        stdlib=sysconfig.get_path("stdlib"),
        installed=tuple(sorted(installed)),
    )


def _holds_distributions(folder: str) -> bool:
    return os.path.isdir(folder) and any(name.endswith(".dist-info") for name in os.listdir(folder))


def function_of(target: Any) -> types.FunctionType | None:
    """The Python function that holds a callable's own logic, under any decorators."""
    while isinstance(target, functools.partial):
        target = target.func
    if isinstance(target, torch.nn.Module):
        target = getattr(target, "_orig_mod", target).forward
    elif not inspect.isroutine(target) and not hasattr(target, "__wrapped__"):
        target = inspect.getattr_static(type(target), "__call__", None)
    target = inspect.unwrap(getattr(target, "__func__", target))
    return target if isinstance(target, types.FunctionType) else None


class Describer:
    def __init__(self, roots: Roots) -> None:
        self.roots = roots
        self._owner_of_file = functools.cache(roots.owner)

    def checking(self, target: object) -> "Describer":
        """A describer for which the target's package counts as the user's own code."""
        function = function_of(target)
        if function is None or self.roots.owner(function.__code__.co_filename) not in (
            Owner.USER,
            Owner.LIBRARY,
        ):
            return self
        file = function.__code__.co_filename
        site_folder = max(
            (folder for folder in self.roots.installed if is_inside(file, folder)), default=None, key=len
        )
        if site_folder:
            package = os.path.join(site_folder, os.path.relpath(file, site_folder).split(os.sep)[0])
            return Describer(dataclasses.replace(self.roots, checked=(package,)))
        return Describer(dataclasses.replace(self.roots, beside=os.path.dirname(file)))

    def owner(self, file: str, caller: Owner | None = None) -> Owner:
        owner = self._owner_of_file(file)
        if owner is not Owner.USER or caller is None:
            return owner
        # A kernel compiler's output lands in a temporary or hidden folder, or in no file at all.
        by_library = caller in (Owner.LIBRARY, Owner.GENERATED) and not self.roots.is_in_project(file)
        return (
            Owner.GENERATED
            if by_library or (caller.can_be_blamed and not linecache.getlines(file))
            else owner
        )

    def stack(self, places: Iterable[Place]) -> tuple[Frame, ...]:
        frames: list[Frame] = []
        for place in places:
            frame = self.frame(place, frames[-1].owner if frames else None)
            if frame.owner is not Owner.CHECKER:
                frames.append(frame)
        return tuple(frames)

    def frame(self, place: Place, caller: Owner | None = None) -> Frame:
        code, file = place.code, place.code.co_filename
        owner = self.owner(file, caller)
        line = place.span[0] if place.span and place.span[0] == place.span[1] else place.line
        name = getattr(code, "co_qualname", code.co_name).replace("<locals>.", "")
        frame = Frame(self.roots.shorten(file), line, name, owner, place.module)
        if not owner.can_be_blamed:
            return frame
        body = source.body_of(code)
        text = linecache.getline(file, line).rstrip()
        column, end_column = _columns(text, line, place.span)
        return dataclasses.replace(
            frame,
            function=body.qualified_name if body else name,
            source=text[:LONGEST_SOURCE_LINE],
            column=column,
            end_column=end_column,
            callee=source.callee_at(file, line, place.span),
            definition_line=definition_line(code),
        )

    def definition(self, target: object) -> Frame | None:
        function = function_of(target)
        return function and self.start_of(function.__code__, function.__module__)

    def start_of(self, code: types.CodeType, module: str = "") -> Frame:
        return dataclasses.replace(self.frame(Place(code, module, definition_line(code))), callee=None)

    def failure(self, error: BaseException) -> Failure:
        places = []
        entry = error.__traceback__
        while entry:
            places.append(Place.of(entry.tb_frame, entry.tb_lasti, entry.tb_lineno))
            entry = entry.tb_next
        stack = self.stack(places[-_DEEPEST_STACK:])
        if isinstance(error, SyntaxError) and error.filename and error.lineno:
            text = (error.text or "").rstrip()[:LONGEST_SOURCE_LINE]
            owner = self.owner(error.filename)
            stack += (
                Frame(self.roots.shorten(error.filename), error.lineno, "<module>", owner, source=text),
            )
        try:
            message = str(error)
        except Exception:
            message = "(its __str__ raised)"
        whole = "".join(traceback.format_exception(error))
        return Failure(
            type(error).__name__, message[:_LONGEST_MESSAGE], stack, whole[-5 * _LONGEST_MESSAGE :]
        )

    def graph_break(self, traced: TracedBreak, above: Iterable[Place], footing: Footing) -> Break:
        """`above` is the real stack over the point that the trace started from."""
        places = [Place(frame.code, frame.module, frame.line, frame.span) for frame in traced.frames]
        blamed = next(
            (frame for frame in reversed(traced.frames) if self.owner(frame.code.co_filename).can_be_blamed),
            traced.frames[0],
        )
        return Break(
            stack=self.stack([*above, *places]),
            operation=self._operation(blamed),
            innermost=self._operation(traced.frames[-1]),
            complaint=traced.complaint,
            explanation=traced.explanation,
            dynamo_id=traced.dynamo_id,
            error=traced.error,
            footing=footing,
        )

    def _operation(self, frame: TracedFrame) -> Operation:
        callee = frame.callee and self._value(frame.callee, called=True)
        operands = dict.fromkeys(self._value(operand, called=False) for operand in frame.operands)
        return Operation(frame.action, callee, tuple(operands))

    def _value(self, operand: Operand, *, called: bool) -> Value:
        live, method = operand.live, operand.method
        if live is UNAVAILABLE:
            return Value(operand.role, method=method)
        if operand.role is Role.OP and (name := custom_ops.name_of(live)):
            definition = self.definition(custom_ops.implementation(live))
            return Value(Role.OP, (name,), has_fake=custom_ops.has_fake(name), definition=definition)
        if operand.role is Role.DISABLED:
            return Value(Role.DISABLED, definition=self.definition(live))
        while isinstance(live, functools.partial):
            live = live.func
        receiver = live.__self__ if type(live) in (types.MethodType, types.BuiltinMethodType) else None
        if receiver is not None and not isinstance(receiver, types.ModuleType) and not live.__module__:
            live, method = receiver, live.__name__
        names = _names(live)
        return Value(
            operand.role,
            names,
            method,
            native=called and _is_native(live, method),
            is_class=isinstance(live, type),
            foreign=_is_foreign(live),
            large=type(live) is int and live >= _LOWEST_ADDRESS,
            library=self._library(names[0]),
            carried=operand.carried,
        )

    def _library(self, name: str) -> str | None:
        package = name.partition(".")[0]
        module = sys.modules.get(package)
        file = getattr(module, "__file__", None) or next(iter(getattr(module, "__path__", ())), None)
        return package if file and self.owner(file) is Owner.LIBRARY else None


def definition_line(code: types.CodeType) -> int:
    body = source.body_of(code)
    return body.definition.lineno if body else code.co_firstlineno


def _names(live: Any) -> tuple[str, ...]:
    for name in ("stdout", "stderr"):
        if live is getattr(sys, name) or live is getattr(sys, f"__{name}__"):
            return (f"sys.{name}",)
    if isinstance(live, types.ModuleType):
        return (live.__name__,)
    if type(live) in (types.FunctionType, types.MethodType, types.BuiltinFunctionType):
        name = live.__name__ if type(live) is types.BuiltinFunctionType else live.__qualname__
        return (f"{live.__module__}.{name}",)
    kind = live if isinstance(live, type) else type(live)
    return tuple(f"{base.__module__}.{base.__qualname__}" for base in kind.__mro__[:-1] or (kind,))


def _is_foreign(live: Any) -> bool:
    if type(live) is types.BuiltinFunctionType:
        return live.__module__ is None
    kind = live if isinstance(live, type) else type(live)
    return kind.__module__ == "builtins" and kind not in _BUILT_IN_TYPES


def _is_native(live: Any, method: str | None) -> bool:
    if method is None and inspect.isroutine(live) and type(live).__module__ == "builtins":
        return type(live) not in (types.FunctionType, types.MethodType)
    if isinstance(live, type) and method in (None, "__new__"):
        constructors = (inspect.getattr_static(live, name) for name in ("__new__", "__init__"))
        return bool(live.__flags__ & _IMMUTABLE_TYPE) or any(map(_is_native_constructor, constructors))
    attribute = inspect.getattr_static(live if method else type(live), method or "__call__", None)
    attribute = getattr(attribute, "__func__", attribute)
    return callable(attribute) and not isinstance(attribute, types.FunctionType)


def _is_native_constructor(constructor: Any) -> bool:
    inherited = constructor is object.__new__ or constructor is object.__init__
    return not inherited and not isinstance(getattr(constructor, "__func__", constructor), types.FunctionType)


def _columns(text: str, line: int, span: source.Span | None) -> tuple[int | None, int | None]:
    """Columns counted in characters from 1, the end exclusive. Python counts UTF-8 bytes from 0."""
    if span is None or span[0] != line or not text:
        return None, None
    encoded = text.encode(errors="replace")
    end = span[3] if span[1] == line else len(encoded)
    return len(encoded[: span[2]].decode(errors="ignore")) + 1, len(encoded[:end].decode(errors="ignore")) + 1
