"""Turns live frames, exceptions and the running process into the model's plain data."""

import dataclasses
import functools
import inspect
import itertools
import os
import platform
import site
import sys
import sysconfig
import traceback
import types
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from ...model.code import LONGEST_SOURCE_LINE, Frame, Owner, Roots, is_inside
from ...model.events import Failure
from . import source

_LONGEST_MESSAGE = 4000
_DEEPEST_STACK = 100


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
        checker=os.path.dirname(os.path.dirname(os.path.dirname(__file__))),
        stdlib=sysconfig.get_path("stdlib"),
        installed=tuple(sorted(installed)),
    )


def _holds_distributions(folder: str) -> bool:
    return os.path.isdir(folder) and any(name.endswith(".dist-info") for name in os.listdir(folder))


def function_of(target: Any) -> types.FunctionType | None:
    """Return the Python function that holds a callable's own logic, under any decorators."""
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
        """Return a describer for which the target's package counts as the user's own code."""
        function = function_of(target)
        return self.checking_file(function.__code__.co_filename) if function else self

    def checking_package(self, package: types.ModuleType) -> "Describer":
        places = getattr(package, "__path__", None) or [str(package.__file__)]
        return Describer(dataclasses.replace(self.roots, checked=tuple(places)))

    def checking_file(self, file: str) -> "Describer":
        if self.roots.owner(file) not in (Owner.USER, Owner.LIBRARY):
            return self
        site_folder = max((folder for folder in self.roots.installed if is_inside(file, folder)), default=None, key=len)
        if site_folder:
            package = os.path.join(site_folder, os.path.relpath(file, site_folder).split(os.sep)[0])
            return Describer(dataclasses.replace(self.roots, checked=(package,)))
        return Describer(dataclasses.replace(self.roots, beside=os.path.dirname(file)))

    def owner(self, file: str, caller: Owner | None = None, module: str = "") -> Owner:
        if module.startswith("compilecheck."):  # the target's own copy, which its ops come from
            return Owner.CHECKER
        owner = self._owner_of_file(file)
        if owner is not Owner.USER or caller is None:
            return owner
        if caller is Owner.TORCH and (file, module) == ("<string>", ""):  # `make_fx` calls the target through a lambda
            return caller
        # A kernel compiler's output lands in a temporary or hidden folder, or in no file at all.
        by_library = caller in (Owner.LIBRARY, Owner.GENERATED) and not self.roots.is_in_project(file)
        return Owner.GENERATED if by_library or (caller.can_be_blamed and not source.lines_in(file)) else owner

    def stack(self, places: Iterable[Place]) -> tuple[Frame, ...]:
        frames: list[Frame] = []
        for place in places:
            frame = self.frame(place, frames[-1].owner if frames else None)
            if frame.owner is not Owner.CHECKER:
                frames.append(frame)
        return tuple(frames)

    def frame(self, place: Place, caller: Owner | None = None) -> Frame:
        code, file = place.code, place.code.co_filename
        is_graph = place.module.startswith("torch.") or file.startswith("<eval_with_key>")  # generated by torch
        owner = Owner.TORCH if is_graph else self.owner(file, caller, place.module)
        line = place.span[0] if place.span and place.span[0] == place.span[1] else place.line
        name = getattr(code, "co_qualname", code.co_name).replace("<locals>.", "")
        frame = Frame(self.roots.shorten(file), line, name, owner, place.module)
        if not owner.can_be_blamed:
            return frame
        body = source.body_of(code)
        text = "".join(source.lines_in(file)[line - 1 : line]).rstrip()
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

    def stack_beneath(self, root: types.CodeType) -> tuple[Frame, ...]:
        """Return the frames that are running now, from the one that `root` called."""
        frames = (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))
        beneath = itertools.takewhile(lambda frame: frame.f_code is not root, frames)
        return self.stack(reversed(list(map(Place.of, beneath))))

    def definition(self, target: object) -> Frame | None:
        function = function_of(target)
        return function and self.start_of(function.__code__, function.__module__)

    def binding(self, module: types.ModuleType, name: str) -> Frame | None:
        """Return the line on which a module of the user's assigns or imports the first part of a dotted name."""
        file = str(getattr(module, "__file__", ""))
        line = source.line_that_binds(file, name.partition(".")[0]) if self.owner(file) is Owner.USER else None
        if line is None:
            return None
        text = source.lines_in(file)[line - 1].rstrip()[:LONGEST_SOURCE_LINE]
        return Frame(self.roots.shorten(file), line, "<module>", module=module.__name__, source=text, callee=name)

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
            stack += (Frame(self.roots.shorten(error.filename), error.lineno, "<module>", owner, source=text),)
        try:
            message = str(error)
        except Exception:  # the user's `__str__` may raise anything
            message = "(its __str__ raised)"
        whole = "".join(traceback.format_exception(error))
        return Failure(type(error).__name__, message[:_LONGEST_MESSAGE], stack, whole[-5 * _LONGEST_MESSAGE :])


def definition_line(code: types.CodeType) -> int:
    body = source.body_of(code)
    return body.definition.lineno if body else code.co_firstlineno


def _columns(text: str, line: int, span: source.Span | None) -> tuple[int | None, int | None]:
    """Return the columns in characters from 1, with the end exclusive. Python counts UTF-8 bytes from 0."""
    if span is None or span[0] != line or not text:
        return None, None
    encoded = text.encode(errors="replace")
    end = span[3] if span[1] == line else len(encoded)
    return len(encoded[: span[2]].decode(errors="ignore")) + 1, len(encoded[:end].decode(errors="ignore")) + 1


def environment() -> dict[str, str]:
    return {"python": platform.python_version(), "torch": str(torch.__version__), "executable": sys.executable}


def is_distributed() -> bool:
    return bool(torch.distributed.is_available() and torch.distributed.is_initialized())


def has_other_ranks() -> bool:
    return is_distributed() and bool(torch.distributed.get_world_size() > 1)


def survives_fork() -> bool:
    """Return whether a fork can go on. It has no CUDA context, and none of a process group's threads."""
    return sys.platform == "linux" and not torch.cuda.is_initialized() and not is_distributed()


def rank() -> int | None:
    if is_distributed():
        return int(torch.distributed.get_rank())
    given = os.environ.get("RANK", "")
    return int(given) if given.isdecimal() else None
