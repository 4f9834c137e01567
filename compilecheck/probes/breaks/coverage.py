"""Tracks what Dynamo has traced, what the real run has executed, and the graph breaks found so far."""

import dataclasses
import inspect
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from types import CodeType, FrameType

import torch

from ..._torch import visibility
from ..._torch.watch import CachedCall, TracedBreak, TracedFrame
from ...model.breaks import Break, Function, TraceStart
from ...model.code import Owner
from ...model.events import BreaksSearched, Visits
from ...values.walk import holds_tensors
from ..target.describe import Describer, Place, definition_line
from ..target.source import CodeKey, Statement, body_of, key_of
from .operations import describe_break


class Coverage:
    def __init__(self, describer: Describer) -> None:
        self._describer = describer
        self._traced_lines: set[tuple[str, int]] = set()
        self._entered: set[CodeKey] = set()
        self._broken: set[CodeKey] = set()
        self._broken_statements: set[Statement] = set()
        self._run: set[CodeKey] = set()
        self._visits: Counter[Statement] = Counter()
        self._functions: dict[CodeKey, Function] = {}
        self._cached: dict[CodeKey, tuple[CachedCall, list[Place]]] = {}
        self._sites: dict[tuple[str, int], Statement] = {}
        self._pending: dict[object, tuple[Break, list[tuple[Statement, Owner]]]] = {}
        self._known: set[object] = set()

    def traced(self, lines: Iterable[tuple[str, int]], codes: Iterable[CodeType]) -> None:
        self._traced_lines.update(lines)
        self._entered.update(map(key_of, codes))

    def has_traced(self, frame: FrameType) -> bool:
        return (frame.f_code.co_filename, frame.f_lineno) in self._traced_lines

    def has_entered(self, code: CodeType) -> bool:
        return key_of(code) in self._entered

    def has_break(self, code: CodeType) -> bool:
        return key_of(code) in self._broken

    def visit(self, statement: Statement) -> int:
        self._visits[statement] += 1
        return self._visits[statement]

    def called(self, frame: FrameType, owner: Owner) -> None:
        key = key_of(frame.f_code)
        if key not in self._run and owner in (Owner.USER, Owner.LIBRARY):
            arguments = inspect.getargvalues(frame)
            names = [name for name in (*arguments.args, arguments.varargs, arguments.keywords) if name]
            tensors = {name: value for name in names if holds_tensors(value := arguments.locals.get(name))}
            wanted = any(getattr(value, "requires_grad", False) for value in tensors.values())
            self._update(
                frame.f_code,
                tensors=tuple(tensors),
                takes_arguments=bool(set(names) - {"self", "cls"}),
                needs_gradients=wanted and torch.is_grad_enabled(),
                returns_nothing=bool(frame.f_code.co_flags & inspect.CO_GENERATOR),  # a context manager
            )
        self._run.add(key)

    def returned(self, code: CodeType, value: object) -> None:
        if key_of(code) in self._functions:
            self._update(code, returns_tensors=holds_tensors(value), returns_nothing=value is None)

    def add(self, traced: TracedBreak, above: Sequence[Place], trace_start: TraceStart) -> None:
        places = [
            *above,
            *(Place(frame.code, frame.module, frame.line, frame.span) for frame in traced.frames),
        ]
        self._broken.update(key_of(place.code) for place in places)
        for depth, frame in enumerate(traced.frames, len(above) + 1):
            self._note_callee(frame, places[:depth])

        identity = (
            trace_start,
            *((place.code.co_filename, place.line, place.span) for place in places),
            traced.explanation,
        )
        if identity in self._known:
            return
        self._known.add(identity)
        statements = list(self._statements_on(places))
        if trace_start is not TraceStart.STEPPED_OVER:
            self._broken_statements.update(statement for statement, _ in statements)
        self._pending[identity] = (describe_break(self._describer, traced, places, trace_start), statements)

    def _statements_on(self, places: Sequence[Place]) -> Iterator[tuple[Statement, Owner]]:
        for place in places:
            file = place.code.co_filename
            owner = self._describer.owner(file)
            body = body_of(place.code) if owner.can_be_blamed else None
            if body and place.line in body.by_line and not visibility.captures_whole(place.module):
                for line in {place.line, place.span[0] if place.span else place.line}:
                    self._sites[self._describer.roots.shorten(file), line] = body.by_line[place.line]
                yield body.by_line[place.line], owner

    def _note_callee(self, frame: TracedFrame, places: list[Place]) -> None:
        if frame.callee and frame.callee.code:  # Dynamo may have refused it without entering it
            self._broken.add(key_of(frame.callee.code))
        if frame.cached_call and (code := getattr(frame.cached_call.function, "__code__", None)):
            self._update(code, cached=True)
            if self._describer.owner(code.co_filename).can_be_blamed:
                self._cached.setdefault(key_of(code), (frame.cached_call, places))

    def cached_calls_not_run(self) -> Iterator[tuple[CachedCall, list[Place]]]:
        # Following one may turn up others.
        while key := next((key for key in self._cached if key not in self._run), None):
            self._run.add(key)
            yield self._cached[key]

    def take_breaks(self) -> list[Break]:
        """Return the breaks not yet taken. A placeholder can send a trace down the wrong branch, so a break that was
        found by stepping over counts only once the real run has been there too."""
        taken = []
        for identity, (found, statements) in list(self._pending.items()):
            if found.trace_start is TraceStart.STEPPED_OVER:
                if not all(self._visits[statement] for statement, _ in statements):
                    continue
                users = [statement for statement, owner in statements if owner is Owner.USER]
                found = dataclasses.replace(found, statement_breaks=self._broken_statements >= set(users[-1:]))
            taken.append(found)
            del self._pending[identity]
        return taken

    def close_pass(self) -> BreaksSearched:
        """Sum up one run over the example calls, and start counting afresh."""
        visits = tuple(Visits(*site, self._visits[statement]) for site, statement in self._sites.items())
        functions = tuple(facts for key, facts in self._functions.items() if key in self._broken)
        self._visits.clear()
        self._known.clear()
        return BreaksSearched(functions, visits)

    def _update(self, code: CodeType, **facts: object) -> None:
        key = key_of(code)
        known = self._functions.get(key) or Function(
            self._describer.roots.shorten(code.co_filename), definition_line(code)
        )
        self._functions[key] = dataclasses.replace(known, **facts)  # type: ignore[arg-type]
