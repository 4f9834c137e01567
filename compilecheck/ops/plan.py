"""Holds the validated options of a `jit_op`, and the files that its kernel is linked against."""

import hashlib
import inspect
import os
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from . import like, parameters
from .keys.uses import Uses, uses_of_parameter
from .parameters import Parameter, Role

# A write within the same tick of the file system's clock leaves the timestamps as they were.
_TICK_NS = 50_000_000
_BLOCK = 2**20
Names = str | Iterable[str]
Layouts = bool | Names | Mapping[str, Any]

SPECIALIZATIONS = {"dtype": "None", "rank": "{0}.dim()", "shape": "{0}.shape", "layout": "({0}.shape, {0}.stride())"}
_SAME_FOR_A_DTYPE = frozenset({"device", "dtype", "element_size", "is_cpu", "is_cuda", "is_floating_point"})
_FOR_BUILDERS = ("device", "dtype", "links")


class Link:
    def __init__(self, path: str | os.PathLike[str], op: str) -> None:
        self.path, self._op = os.path.abspath(path), op
        self._seen: tuple[object, bytes | None] = None, None

    def content(self) -> bytes:
        """Return a hash of the file, which is read again only if it may have changed."""
        stamp, digest = self._seen
        try:
            status = os.stat(self.path)
            now = (status.st_mtime_ns, status.st_ctime_ns, status.st_size, status.st_ino)
            if now != stamp or digest is None:
                is_settled = abs(time.time_ns() - status.st_ctime_ns) > _TICK_NS
                digest = self._hash()
                self._seen = now if is_settled else None, digest
        except OSError as error:
            if digest is None:  # otherwise it is being replaced, or was cleaned up, and the built kernel still holds
                raise type(error)(
                    error.errno, f"{self._op} cannot read its link input: {error.strerror}", self.path
                ) from None
        return digest

    def _hash(self) -> bytes:
        digest = hashlib.sha256()
        with open(self.path, "rb") as file:
            while block := file.read(_BLOCK):
                digest.update(block)
        return digest.digest()


@dataclass(frozen=True)
class Plan:
    op: str
    launch: Callable[..., Any]
    takes_kernel: bool
    parameters: Sequence[Parameter]
    mutated: tuple[str, ...]
    outputs: Mapping[str, tuple[like.Allocator, tuple[str, ...]]]
    """Says how each out-parameter is made, and from which arguments."""
    returned: tuple[str, ...]
    """A call returns these outputs and mutated inputs. If there are none, it returns what the launch does."""
    layouts: Mapping[str, Any]
    for_builder: Mapping[str, Uses]
    """Says what the builder takes, and how it uses each."""
    specialize: str | None
    links: tuple[Link, ...]
    signature: inspect.Signature

    @property
    def arguments(self) -> list[Parameter]:
        return [parameter for parameter in self.parameters if parameter.is_argument]

    @property
    def constants(self) -> list[Parameter]:
        return [parameter for parameter in self.parameters if parameter.role is Role.CONSTANT]

    @property
    def inspected(self) -> list[str]:
        """Return the tensors of which the builder may read more than dtype and device, unless `specialize` says."""
        tensors = (found.name for found in self.parameters if found.holds_tensors or found.role is Role.OUTPUT)
        return [
            name
            for name in (() if self.specialize else tensors)
            if any(not use.path or use.path[0] not in _SAME_FOR_A_DTYPE for use in self.for_builder.get(name, ()))
        ]


def make_plan(
    op: str,
    launch: Callable[..., Any],
    *,
    takes_kernel: bool,
    build: Callable[..., Any] | None,
    mutates_args: Names,
    outputs: Mapping[str, like.Like | like.Allocator],
    returns: Names,
    contiguous: Layouts,
    specialize: str | None,
    links: tuple[Link, ...],
) -> Plan:
    found, annotation = parameters.read(launch, op, takes_kernel, outputs)
    names = [parameter.name for parameter in found]
    arguments = [parameter.name for parameter in found if parameter.is_argument]
    tensors = [parameter.name for parameter in found if parameter.holds_tensors]
    like.require_known(outputs, "`outputs`", op, names)
    returned = _names(returns) or tuple(outputs)
    like.require_known(returned, "`returns`", op, [*outputs, *tensors])
    if unreturned := [name for name in outputs if name not in returned]:
        raise ValueError(f"{op}: `returns` leaves out the output `{unreturned[0]}`")
    # An out-parameter is written too, but is the op's own until it is returned.
    written = tensors if mutates_args == "unknown" else [name for name in _names(mutates_args) if name not in outputs]
    like.require_known(written, "`mutates_args`", op, tensors)
    mutated = tuple(name for name in tensors if name in written or name in returned)
    layouts = _layouts(contiguous, [*tensors, *outputs])
    like.require_known(layouts, "`contiguous`", op, [*tensors, *outputs])
    allocators = {name: like.allocator(outputs[name], op, arguments) for name in returned if name in outputs}
    for name in outputs.keys() & layouts:
        allocators[name] = _in_layout(allocators[name][0], layouts.pop(name)), allocators[name][1]
    if specialize not in (None, *SPECIALIZATIONS):
        raise ValueError(f"{op}: `specialize` is one of {', '.join(SPECIALIZATIONS)}, not {specialize!r}")
    if outputs:
        annotation = torch.Tensor if len(outputs) == 1 else tuple[(torch.Tensor,) * len(outputs)]  # type: ignore[misc]
    elif returned:
        annotation = None
    elif annotation is inspect.Signature.empty:
        raise TypeError(f"{op}: annotate what the function returns, which may be `-> None`, or give `outputs`")
    if annotation is None and not mutated:
        raise ValueError(
            f"{op} returns nothing and writes nothing, so a compiler would drop the call. Name the tensors that the "
            "kernel writes in `outputs`, `returns` or `mutates_args`."
        )
    wanted = like.wanted_by(build, op, list(dict.fromkeys([*names, *_FOR_BUILDERS]))) if build else ()
    return Plan(
        op,
        launch,
        takes_kernel,
        found,
        mutated,
        allocators,
        returned,
        layouts,
        {name: uses_of_parameter(build, name) for name in wanted},
        specialize,
        links,
        parameters.signature_of_op(op, found, annotation),
    )


def _in_layout(allocate: like.Allocator, layout: Any) -> like.Allocator:
    if layout is torch.contiguous_format:  # the keyword would double its cost
        return lambda *arguments: allocate(*arguments).contiguous()
    return lambda *arguments: allocate(*arguments).contiguous(memory_format=layout)


def _names(names: Names) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names)


def _layouts(contiguous: Layouts, tensors: Sequence[str]) -> dict[str, Any]:
    if isinstance(contiguous, Mapping):
        return dict(contiguous)
    names = (tensors if contiguous else ()) if isinstance(contiguous, bool) else _names(contiguous)
    return dict.fromkeys(names, torch.contiguous_format)
