"""Records why Dynamo recompiles a frame, and when it reaches the recompile limit."""

import contextlib
import dataclasses
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from types import CodeType
from typing import Any

import torch
from torch._dynamo import convert_frame

from .specializing import Specialized
from .watch import hook

# Guards are kept as source text, so text is the only form that their failures come in.
_ENTRY = re.compile(r"\S*?/(\d+): (.*)", re.DOTALL)
_TENSOR = re.compile(r"tensor '(.+?)' (.+?) mismatch(?: at index (\d+))?")
_SOURCE = re.compile(r"(?<![\w.'\"])(?!not\b|math\.)[A-Za-z_]\w*\b(?!\()(?:\.\w+(?:\(\))?|\[[^\[\]]*\])*")
_PLACE = re.compile(r"# (\S+\.py):(\d+) in |File \"(.+?)\", line (\d+)")


@dataclass(frozen=True)
class FailedGuard:
    subject: str
    text: str
    about_kind: bool
    places: tuple[tuple[str, int], ...]
    """The guard came from these lines. Dynamo drops the front of some paths."""

    @property
    def about_backend(self) -> bool:
        """Return whether the guard failed because the function was compiled again with other options."""
        return self.text.startswith("BACKEND_MATCH")

    @property
    def is_size_0_or_1(self) -> bool:
        """Return whether a symbolic size was 0 or 1, for which Dynamo always compiles a graph of its own."""
        return self.text.startswith("2 <= ")


@dataclass(frozen=True)
class Recompile:
    code: CodeType
    guard: FailedGuard | None
    limit: int | None
    """This is the recompile limit, if Dynamo refused to compile again."""
    all_guards: tuple[FailedGuard, ...] = ()
    """Each graph that is already compiled has failed one of these."""


@dataclass(frozen=True)
class OwnGraphs:
    """These are the graphs of a frame that one test has run. Only a compile that follows one of them is a recompile."""

    numbers: frozenset[int]
    count_alone_if_silent: bool
    """The other graphs do not count against the limit, unless reaching it raises an error."""
    count_alone: bool
    """The other graphs do not count against the limit at all."""


@dataclass
class RecompileLog:
    entries: list[Recompile] = field(default_factory=list)
    own: OwnGraphs | None = None
    is_fullgraph: bool = False
    is_past_limit: bool = False
    """The compile went ahead only because the other graphs were not counted."""
    cause: FailedGuard | None = None
    """This is why the frame was compiled again, even if the graph that failed was another test's."""
    _code: CodeType | None = None
    _guard: FailedGuard | None = None
    _reasons: list[str] = field(default_factory=list)

    @contextlib.contextmanager
    def installed(self) -> Iterator["RecompileLog"]:
        with hook(convert_frame, "_compile", self._on_compile), self.installed_for(None):
            yield self

    @contextlib.contextmanager
    def installed_for(self, code: CodeType | None) -> Iterator["RecompileLog"]:
        """Install the hooks for a compile that has already begun."""
        self._code = code
        with (
            hook(convert_frame, "get_and_maybe_log_recompilation_reasons", self._on_reasons),
            hook(convert_frame, "exceeds_recompile_limit", self._on_limit_check),
        ):
            yield self

    def _on_compile(self, compile_frame: Callable[..., Any], code: CodeType, *args: Any, **kwargs: Any) -> Any:
        self._code, self._guard, self._reasons = code, None, []
        return compile_frame(code, *args, **kwargs)

    def _on_reasons(self, find: Callable[..., list[str]], *args: Any, **kwargs: Any) -> list[str]:
        self._reasons = reasons = find(*args, **kwargs)
        self._guard = newest_failure(reasons, self.own.numbers if self.own else None)
        self.cause = self._guard or newest_failure(reasons)
        return reasons

    def _on_limit_check(self, check: Callable[..., tuple[bool, str]], *args: Any) -> tuple[bool, str]:
        exceeded, setting = check(*args)
        if exceeded and self.own and self._counts_alone(self.own):
            exceeded, setting = check(*_with_at_most(len(self.own.numbers), *args))
            self.is_past_limit = not exceeded
        if self._code and (exceeded or self._guard):
            limit = getattr(torch._dynamo.config, setting) if exceeded else None
            entries = filter(None, map(_ENTRY.match, self._reasons if exceeded else ()))
            self.entries.append(Recompile(self._code, self._guard, limit, tuple(_parse(entry[2]) for entry in entries)))
        return exceeded, setting

    def _counts_alone(self, own: OwnGraphs) -> bool:
        would_raise = self.is_fullgraph or torch._dynamo.config.fail_on_recompile_limit_hit
        return own.count_alone or (own.count_alone_if_silent and not would_raise)


def _with_at_most(graphs: int, cache_size: Any, compile_id: Any) -> tuple[Any, Any]:
    counts = {name: min(count, graphs) for name, count in vars(cache_size).items()}
    number = min(compile_id.frame_compile_id, graphs)
    return dataclasses.replace(cache_size, **counts), dataclasses.replace(compile_id, frame_compile_id=number)


def recompile_limit() -> int:
    return int(torch._dynamo.config.recompile_limit)


def newest_failure(reasons: list[str], among: frozenset[int] | None = None) -> FailedGuard | None:
    """Return the failed guard of the newest graph, given the reasons why each cached graph was rejected."""
    entries = [entry for reason in reasons if (entry := _ENTRY.match(reason))]
    entries = [entry for entry in entries if among is None or int(entry[1]) in among]
    return _parse(max(entries, key=lambda entry: int(entry[1]))[2]) if entries else None


def places_that_fixed(subject: str, size_guards: dict[str, str]) -> tuple[tuple[str, int], ...]:
    """Return the lines that specialized a size. It fails as a plain tensor guard, which does not name them."""
    guards = (_parse(f"{source}  # {place}") for source, place in size_guards.items())
    return next((guard.places for guard in guards if guard.subject == subject), ())


def op_that_fixed(subject: str, specialized: Iterable[Specialized]) -> Specialized | None:
    """Return the op's argument that was computed from the value. A float's source has a conversion around it."""
    mention = re.compile(rf"(?<![\w.]){re.escape(subject)}(?![\w.\[])")
    return next(
        (use for use in specialized if any(mention.search(_with_calls(_plain(text))) for text in use.sources)), None
    )


def _plain(text: str) -> str:
    text = re.sub(r"\b[LG]\['(\w+)'\]", r"\1", text)
    return re.sub(r"\._(?:modules|parameters|buffers)\['(\w+)'\]", r".\1", text)


def _with_calls(text: str) -> str:
    return re.sub(r"\.(size|stride)\(\)\[(\d+)\]", r".\1(\2)", text)


def _parse(reason: str) -> FailedGuard:
    places = tuple((file or path, int(line or number)) for file, line, path, number in _PLACE.findall(reason))
    text = _plain(re.split(r"\s+# |\n|\. Guard failed on a parameter", reason)[0].strip())
    if tensor := _TENSOR.match(text):
        name, aspect, index = tensor.groups()
        if index:
            return FailedGuard(f"{name}.{aspect}({index})", text, False, places)
        return FailedGuard(name, text, True, places)
    source = _SOURCE.search(text)
    subject = _with_calls(source[0]) if source else text
    return FailedGuard(subject, text, text.startswith(("___check_type_id", "GLOBAL_STATE")), places)
