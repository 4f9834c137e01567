"""Watches one frame of a real compile, where Dynamo handles a graph break itself and no exception comes out."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from torch._dynamo import exc

from ..model.breaks import Action, ErrorKind
from . import errors
from .watch import TracedBreak, Watch, action_of, hook

BREAKS = (exc.Unsupported, exc.UserError)
"""Dynamo turns these exceptions into graph breaks. Any other ends the compile."""


@dataclass
class LiveWatch(Watch):
    breaks: list[TracedBreak] = field(default_factory=list)
    abandoned: bool = False
    """Dynamo could not resume after a break, so the rest of the frame runs uncompiled."""
    own_error: Exception | None = None

    @contextlib.contextmanager
    def installed(self) -> Iterator["LiveWatch"]:
        # An exception that is caught within the step that raised it can be seen only as it is made.
        with super().installed(), hook(exc.TorchDynamoException, "__init__", self._on_exception):
            try:
                yield self
            finally:
                self._origin = None  # its traceback leads back here, a cycle that would hold the program's frames

    def on_step(self, step: Callable[..., bool], translator: Any) -> bool:
        if not self._steps and self._origin and not isinstance(self._origin[0], exc.ObservedException):
            self._origin = None  # Dynamo got past it
        return super().on_step(lambda translator: self._run(step, translator), translator)

    def _run(self, step: Callable[..., bool], translator: Any) -> bool:
        try:
            goes_on = step(translator)
        except exc.SpeculationRestartAnalysis:
            if len(self._steps) == 1:
                self._record(self._origin[0] if self._origin else None)
            raise
        except exc.RestartAnalysis:
            raise
        except Exception as error:
            found_nothing_to_compile = isinstance(error, exc.SkipFrame) and _action(translator) is Action.RETURN
            if len(self._steps) == 1 and not found_nothing_to_compile and not self.backend_raised:
                self.note(error)
                self._record(error)
                self.abandoned = True
            raise
        if not goes_on and translator.output.should_exit and _action(translator) is Action.BRANCH:
            self._record(self._origin[0] if self._origin else None)
        return goes_on

    def _on_exception(self, initialize: Callable[..., None], error: BaseException, *args: Any, **kwargs: Any) -> None:
        initialize(error, *args, **kwargs)
        if self._steps and isinstance(error, BREAKS):
            handled = sys.exc_info()[1]
            if self._origin and handled and self._descends_from_origin(handled):
                self._origin = (error, self._origin[1])
            else:
                self.note(error)

    def _record(self, error: BaseException | None) -> None:
        try:
            # The later ones only say that Dynamo cannot resume, as in a loop.
            links = errors.chain(error) if isinstance(error, (*BREAKS, exc.SkipFrame)) else ()
            causes = [link for link in links if isinstance(link, BREAKS)]
            if error and (causes or not isinstance(error, exc.SkipFrame)):
                self.breaks.append(self.break_at_origin(causes[-1] if causes else error))
            else:  # torch 2.7 makes no exception for a branch on a tensor
                is_branch = _action(self._steps[-1].translator) is Action.BRANCH
                complaint = ErrorKind.DATA_DEPENDENT if is_branch else ErrorKind.OTHER
                text = str(error or "Dynamo ends the graph here")
                self.breaks.append(TracedBreak(self.frames_now(), complaint, text, None, text))
        except Exception as failure:  # it must not become the program's
            self.own_error = failure


def _action(translator: Any) -> Action:
    return action_of(translator.current_instruction.opname)
