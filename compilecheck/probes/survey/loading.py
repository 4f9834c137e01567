"""Loads recorded calls, and finds out whether they still give their recorded results."""

import functools
import os
import zipfile
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from ..._torch import isolation
from ..._torch.gpu import synchronize
from ...kernels import randomness
from ...kernels.memory import ONES, ZEROS, Allocations
from ...model.errors import UsageError
from ...model.events import Emit, Replayable
from ...model.recorded import ARGUMENTS, RESULTS
from ...values import compare
from ...values.stored import Reader
from ...values.tolerance import Tolerance
from ..target.calls import Call
from ..target.exercise import summary
from ..trials import Trial
from .names import finder
from .saving import comparable


class RecordedCalls:
    def __init__(self, package: str, device: str | None) -> None:
        """With a `device`, tensors that were on an accelerator go there."""
        self._package, self._device = package, device

    def call(self, path: str) -> Call:
        arguments, _ = self._read(path, ARGUMENTS)
        return Call(tuple(arguments["args"]), arguments["kwargs"])

    def replays(self, function: Callable[..., Any], paths: Sequence[str], emit: Emit) -> Iterator[Trial]:
        for path in paths:
            yield Trial(functools.partial(self._replay, function, path, emit), path)

    def _replay(self, function: Callable[..., Any], path: str, emit: Emit) -> None:
        try:
            difference = self._difference(function, path)
        except UsageError as error:
            difference = str(error).removesuffix(".")
        except Exception as error:  # the package's code may raise anything
            difference = f"it raises {summary(error)} when it is made again"
        emit(Replayable(path, difference))

    def _difference(self, function: Callable[..., Any], path: str) -> str | None:
        expected, _ = self._read(path, RESULTS)
        actual, tolerance = self._results(function, path, expected, ZEROS)
        if not compare.differences(expected, actual, tolerance):
            return None
        # What two replays disagree on is uninitialized or drawn from the kernel's own generator, and cannot repeat.
        repeated, again = (self._results(function, path, expected, byte)[0] for byte in (ZEROS, ONES))
        is_random = {found.what for found in compare.differences(actual, repeated, tolerance)}
        for label, first in actual.items():
            recorded, second = expected.get(label), again.get(label)
            parts = first, second, recorded
            if all(isinstance(part, torch.Tensor) and part.shape == first.shape for part in parts):
                # Two draws agree on some elements by chance.
                is_unsteady = (compare.gaps(first, second) != 0) | (label in is_random)
                actual[label] = torch.where(is_unsteady, recorded.to(first.device), first)
            elif not isinstance(first, torch.Tensor) and first != second:
                actual[label] = recorded
        if not (found := compare.differences(expected, actual, tolerance)):
            return None
        what = "an argument that it writes" if found[0].what.isdigit() else f"`{found[0].what}`"
        return f"it gives another result than the recorded one. In {what}, {found[0].detail}"

    def _results(self, function: Any, path: str, expected: Any, byte: int) -> tuple[dict[str, Any], Tolerance]:
        arguments, tensors = self._read(path, ARGUMENTS)
        tolerance = Tolerance.estimated(tensors)
        randomness.set_portable_state(arguments["random"])
        with isolation.uncompiled(), Allocations(byte, guard=True):
            result = function(*arguments["args"], **arguments["kwargs"])
        synchronize()
        return comparable(result, {at: tensor for at, tensor in enumerate(tensors) if str(at) in expected}), tolerance

    def _read(self, path: str, member: str) -> tuple[Any, list[torch.Tensor]]:
        try:
            with zipfile.ZipFile(path) as archive:
                reader = Reader(archive, finder(self._package), self._place)
                return reader.read(member), reader.tensors
        except UsageError:
            raise
        except (OSError, zipfile.BadZipFile, ValueError, LookupError, TypeError, RuntimeError, ImportError) as error:
            raise UsageError(f"cannot load `{os.path.basename(path)}`: {summary(error)}.") from None

    def _place(self, kind: str) -> str:
        if kind in ("cpu", "meta"):
            return kind
        if not (self._device or torch.cuda.is_available()):
            raise UsageError("it was recorded on a GPU, and torch sees none here. --device cpu moves its tensors.")
        return self._device or kind
