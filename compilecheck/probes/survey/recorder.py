"""Records the outermost call into a package that reaches a kernel, and that can be saved.

The outermost call is the one that the package's users make. Varying its arguments shows the faults that they can meet,
and no fault that a `contiguous()` or a check on the way to the kernel rules out.
"""

import contextlib
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

from ..._torch import kernel_calls
from ..._torch.own_code import never_a_frame
from ...model.audit import KernelKind
from ...model.events import CheckerFailed, Emit, Unchecked
from ...model.recorded import REACHED, Kernel, Novelty, Reached, RecordingPlan, belongs_to
from ...values.classes import looks_like_address
from ...values.scopes import object_scopes
from ...values.walk import holds_tensors, tensors_in
from ..launches import KNOW_NO_TENSORS, launching_frame
from .saving import Draft
from .signatures import Quota, Signature, signature_of

Function = Callable[..., Any]
CheckLive = Callable[[str, Function, tuple[Any, ...], dict[str, Any]], None]
_OURS = __name__.partition(".")[0]


@dataclass(eq=False)
class Callee:
    target: str
    modules: tuple[str, ...]
    kernel: Kernel | None = None
    """It is known from the start for an op or a Function. Whether a plain function is a kernel shows when it runs."""
    as_called: Any = None
    """This is the op, or the `apply` of the Function."""
    not_saved: str | None = None
    quota: Quota = field(default_factory=Quota)
    has_run: bool = False
    has_run_alone: bool = False
    is_known: bool = False
    """It has run during a call that was saved, or has been tried itself."""


@dataclass
class _Step:
    """Describes a call in progress that is watched for the kernels that it reaches."""

    callee: Callee
    is_saving: bool
    launches: bool = False
    kernels: dict[Kernel, None] = field(default_factory=dict)
    callees: set[Callee] = field(default_factory=set)


class _Thread(threading.local):
    def __init__(self) -> None:
        self.steps: list[_Step] = []
        self.is_in_kernel = False
        self.is_covered = False
        """Calls of a function further out have been saved."""


class Recorder:
    def __init__(self, plan: RecordingPlan, emit: Emit, check_live: CheckLive) -> None:
        self._plan, self._emit, self._check_live = plan, emit, check_live
        self._thread, self._settled = _Thread(), set[Kernel]()

    @never_a_frame
    def call(self, callee: Callee, function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        thread = self._thread
        is_inner = thread.is_in_kernel or kernel_calls.is_in_backward()
        if not callee.has_run_alone:
            self._note_reached(callee, is_inner)
        if is_inner:
            return function(*args, **kwargs)
        if thread.steps and thread.steps[-1].is_saving:
            return self._watched(_Step(callee, is_saving=True), function, args, kwargs)
        if callee.quota.is_open and not (thread.is_covered and callee.is_known):
            signature = signature_of(args, kwargs)
            if (novelty := callee.quota.novelty(signature)) and kernel_calls.is_plain_call():
                return self._recorded(callee, signature, novelty, function, args, kwargs)
        if thread.steps:
            return self._watched(_Step(callee, is_saving=False), function, args, kwargs)
        was_covered = thread.is_covered
        thread.is_covered, thread.is_in_kernel = was_covered or callee.quota.has_kept, callee.kernel is not None
        try:
            return function(*args, **kwargs)
        finally:
            thread.is_covered, thread.is_in_kernel = was_covered, False

    def call_foreign(self, function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Call another package's Function, whose launches are not those of its caller."""
        if not self._thread.steps:
            return function(*args, **kwargs)
        with self._profiled(None):
            return function(*args, **kwargs)

    def is_called_by_package(self) -> bool:
        frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()) if frame.f_code.co_name != "recorded")
        return any(belongs_to(self._plan.package, frame.f_globals.get("__name__")) for frame in frames)

    @contextlib.contextmanager
    def own_errors_reported(self) -> Iterator[None]:
        """Keep our own work from failing the program, and from being recorded."""
        was_in_kernel, self._thread.is_in_kernel = self._thread.is_in_kernel, True
        try:
            with self._profiled(None) if self._thread.steps else contextlib.nullcontext():
                yield
        except OSError as error:
            self._emit(Unchecked("some calls", f"they could not be written to {self._plan.folder}: {error.strerror}"))
        except Exception as error:  # the command reports it
            self._emit(CheckerFailed.while_loading(error))
        finally:
            self._thread.is_in_kernel = was_in_kernel

    def _note_reached(self, callee: Callee, is_inner: bool) -> None:
        if callee.has_run and is_inner:
            return
        callee.has_run, callee.has_run_alone = True, not is_inner
        self._write(Reached(callee.target, None if is_inner else callee.kernel))

    def _write(self, reached: Reached) -> None:
        with self.own_errors_reported(), open(self._plan.path(REACHED), "ab") as file:
            file.write(reached.to_line())

    def _recorded(
        self, callee: Callee, signature: Signature, novelty: Novelty, function: Function, args: Any, kwargs: Any
    ) -> Any:
        draft = Draft(self._plan, callee.target, signature, novelty)
        with self.own_errors_reported():
            draft.begin(args, kwargs, callee.not_saved)
        callee.is_known = True
        if draft.is_full:
            callee.quota.close(novelty)
            if novelty is not Novelty.SIZE:
                self._write(Reached(callee.target, has_more_calls=True))
        if not draft.takes_tensors or draft.is_surplus:
            callee.quota.count(signature, has_kept=draft.has_kept, has_no_kernel=not draft.takes_tensors)
            return self._covered(callee, function, args, kwargs)
        try:
            result = self._watched(step := _Step(callee, draft.is_saving), function, args, kwargs, is_root=True)
        except BaseException:
            draft.discard()
            callee.quota.count(None)
            raise
        with self.own_errors_reported(), contextlib.closing(draft):
            self._finish(step, draft, function, args, kwargs, result)
        callee.quota.count(signature, has_kept=draft.has_kept, has_no_kernel=not step.kernels)
        return result

    def _covered(self, callee: Callee, function: Function, args: Any, kwargs: Any) -> Any:
        """Make a call that is not recorded after all."""
        was_open, callee.quota.is_open = callee.quota.is_open, False
        try:
            return self.call(callee, function, args, kwargs)
        finally:
            callee.quota.is_open = was_open

    def _finish(self, step: _Step, draft: Draft, function: Function, args: Any, kwargs: Any, result: Any) -> None:
        if not step.kernels:
            return
        callee, is_entry = step.callee, not self.is_called_by_package()
        if draft.is_saving and draft.finish(result, tuple(step.kernels), callee.modules, is_entry):
            self._settled.update(step.kernels)
            for inner in step.callees:
                inner.is_known = True
            return
        unsaved = tuple(kernel for kernel in step.kernels if kernel not in self._settled)
        if unsaved and not self._thread.steps and draft.not_saved:
            self._settled.update(unsaved)
            if (name := draft.write_header_alone(unsaved, callee.modules, is_entry)) and not draft.is_too_large:
                self._check_live(name, callee.as_called or function, args, kwargs)

    def _watched(self, step: _Step, function: Function, args: Any, kwargs: Any, *, is_root: bool = False) -> Any:
        thread, kernel = self._thread, step.callee.kernel
        thread.steps.append(step)
        thread.is_in_kernel = kernel is not None
        try:
            with self._profiled(None if kernel else self._on_event):
                result = function(*args, **kwargs)
        finally:
            thread.steps.pop()
            thread.is_in_kernel = False
        stands_alone = is_root and (result is None or not thread.steps)
        if step.launches and (stands_alone or _is_kernel(args, kwargs, result)):
            name = step.callee.target.partition(":")[2]
            kernel, step.launches = Kernel(step.callee.target, KernelKind.FUNCTION, name), False
        step.kernels.update({kernel: None} if kernel else {})
        if thread.steps:
            outer = thread.steps[-1]
            outer.launches |= step.launches
            outer.kernels.update(step.kernels)
            outer.callees.update((step.callee, *step.callees))
        return result

    @contextlib.contextmanager
    def _profiled(self, on_event: Any) -> Iterator[None]:
        earlier = sys.getprofile()
        sys.setprofile(on_event)
        try:
            yield
        finally:
            if earlier is None or callable(earlier):
                sys.setprofile(earlier)
            else:  # cProfile installs a native function
                earlier.enable()

    def _on_event(self, frame: FrameType, event: str, value: Any) -> None:
        if (launching := launching_frame(frame, event, value)) and self._thread.steps:
            package = str(launching.f_globals.get("__name__")).partition(".")[0]
            if package not in KNOW_NO_TENSORS and package != _OURS:
                self._thread.steps[-1].launches = True
                sys.setprofile(None)  # a kernel compiler may run next, and would be slow under it


def _is_kernel(args: tuple[Any, ...], kwargs: dict[str, Any], result: object) -> bool:
    """Return whether a function that launches takes and returns tensors. Otherwise it is a part of its caller."""
    has_address = any(map(looks_like_address, (*args, *kwargs.values())))
    return holds_tensors((args, kwargs)) and bool(tensors_in(result, open_=object_scopes)) and not has_address
