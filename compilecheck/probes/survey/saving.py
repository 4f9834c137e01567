"""Writes one call to a file: its arguments before it runs, and its results afterwards."""

import contextlib
import json
import os
import threading
import zipfile
import zlib
from collections.abc import Iterator
from typing import Any

import torch

from ...kernels import randomness
from ...model.codec import encode
from ...model.recorded import ARGUMENTS, CALL, DRAFT, HEADER, PLACES, RESULTS, Header, Kernel, Novelty, RecordingPlan
from ...values.classes import looks_like_address
from ...values.scopes import object_scopes
from ...values.stored import NotSaved, TooLarge, Writer, content_of
from ...values.tensors import is_plain
from ...values.walk import MOST_PARTS, tensors_in, walk
from ..target.autocast import current_autocast
from .names import finder
from .signatures import Signature, digest


class Draft:
    """The file gets its final name only when it is whole, so a crash or a full disk leaves no torn call."""

    def __init__(self, plan: RecordingPlan, function: str, signature: Signature, novelty: Novelty) -> None:
        self._plan, self._function, self._signature, self._novelty = plan, function, signature, novelty
        self._prefix = f"{plan.run}.{digest(function)}."
        self._path = plan.path(f".{digest(function)}.{novelty.value}.{digest(signature.feature(novelty))}{CALL}")
        self._draft = plan.path(f".{os.getpid()}.{threading.get_ident()}.{id(self)}{DRAFT}")
        self._archive: zipfile.ZipFile | None = None
        self._modes = not torch.is_grad_enabled(), current_autocast()
        self.takes_tensors = self.is_surplus = self.is_saving = self.is_too_large = self._needs_gradients = False
        self.has_kept = self.is_full = False
        """A process of the command has saved a call of the function, or as many such calls as there are places."""
        self.not_saved: str | None = None

    def begin(self, args: tuple[Any, ...], kwargs: dict[str, Any], not_saved: str | None) -> None:
        tensors = tensors_in((args, kwargs), open_=object_scopes).values()
        self.takes_tensors, self.not_saved = bool(tensors), not_saved
        self._needs_gradients = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
        files = [entry for entry in os.scandir(self._plan.folder) if entry.name.startswith(self._plan.run)]
        kept = [entry.name for entry in files if entry.name.startswith(self._prefix) and entry.name.endswith(CALL)]
        alike, is_kept = sum(f".{self._novelty.value}." in name for name in kept), os.path.exists(self._path)
        self.has_kept, self.is_full = bool(kept), alike >= PLACES[self._novelty] and not is_kept
        self.is_surplus = self.is_full or is_kept
        if not tensors or self.is_surplus or not_saved:
            return
        room = min(self._plan.most_bytes - sum(map(_size, files)), self._plan.most_bytes_of_a_call)
        with self._writing():
            self._archive = zipfile.ZipFile(self._draft, "w")
            self._writer = Writer(self._archive, finder(self._plan.package), room)
            self._writer.write(ARGUMENTS, {"args": args, "kwargs": kwargs, "random": randomness.portable_state()})
            self._given = [(tensor, _checksum(tensor)) for tensor in self._writer.tensors]
            self.is_saving = True

    def finish(self, result: object, kernels: tuple[Kernel, ...], modules: tuple[str, ...], is_entry: bool) -> bool:
        """Add the results and publish the file. Return whether that worked."""
        assert self._archive
        with self._writing():
            written = {at: tensor for at, (tensor, before) in enumerate(self._given) if _checksum(tensor) != before}
            self._writer.write(RESULTS, comparable(result, written))
            self._publish(self._archive, self._header(kernels, modules, is_entry), self._path)
            self.has_kept = True
        return self.not_saved is None

    def write_header_alone(self, kernels: tuple[Kernel, ...], modules: tuple[str, ...], is_entry: bool) -> str | None:
        """Say that the call could not be saved. Return the file's name, unless another process was first."""
        path = self._plan.path(f".unsaved.{digest((self._function, kernels))}{CALL}")
        if os.path.exists(path):
            return None
        self._archive = zipfile.ZipFile(self._draft, "w")
        self._publish(self._archive, self._header(kernels, modules, is_entry), path)
        return os.path.basename(path)

    def discard(self) -> None:
        archive, self._archive, self.is_saving = self._archive, None, False
        if archive:
            with contextlib.suppress(OSError):  # the disk may be full
                archive.close()
            with contextlib.suppress(OSError):
                os.unlink(self._draft)

    close = discard

    def _header(self, kernels: tuple[Kernel, ...], modules: tuple[str, ...], is_entry: bool) -> Header:
        facts = self._needs_gradients, *self._modes, digest(self._signature.kind), self._signature.elements
        return Header(self._function, kernels, modules, is_entry, *facts, self.not_saved)

    def _publish(self, archive: zipfile.ZipFile, header: Header, path: str) -> None:
        archive.writestr(HEADER, json.dumps(encode(header), indent=1))
        archive.close()
        os.replace(self._draft, path)
        self._archive = None

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except (NotSaved, OSError) as error:
            self.not_saved = f"writing it failed: {error.strerror}" if isinstance(error, OSError) else str(error)
            self.is_too_large = isinstance(error, TooLarge)
            self.discard()
        except BaseException:
            self.discard()
            raise


def comparable(result: object, written: dict[int, torch.Tensor]) -> dict[str, Any]:
    """Return the tensors and numbers in a call's result, and the arguments that it wrote, each under a label."""
    values = {node.label: node.value for node in walk([("output", result)], object_scopes, MOST_PARTS)}
    values |= {str(position): tensor for position, tensor in written.items()}
    return {
        label: value.detach().resolve_conj().resolve_neg().clone() if isinstance(value, torch.Tensor) else value
        for label, value in values.items()
        if (is_plain(value) if isinstance(value, torch.Tensor) else type(value) in (bool, int, float))
        and not looks_like_address(value)
    }


def _checksum(tensor: torch.Tensor) -> int:
    """Return a checksum of the tensor's memory. A native kernel's write does not raise a tensor's version."""
    return zlib.crc32(content_of(tensor.untyped_storage()))


def _size(entry: os.DirEntry[str]) -> int:
    try:
        return entry.stat().st_size
    except FileNotFoundError:  # another process has renamed its draft
        return 0
