"""Finds raw addresses that outlive their tensors when `torch.compile` splits a function at its graph breaks.

Each tensor whose address is taken keeps its memory, so that nothing is really freed. At the moment when it would be,
that memory is overwritten. If the result changes, or the memory does again, the address was used after that moment.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch

from ..._torch import dispatch, isolation
from ..._torch.addresses import HeldMemory, addresses_taken
from ..._torch.gpu import synchronize
from ..._torch.own_code import never_a_frame
from ...kernels import memory
from ...kernels.memory import ONES, ZEROS
from ...model.audit import PointerDangled
from ...model.code import Frame
from ...model.events import Event, Unchecked
from ...values.spelling import as_arguments, spell
from ...values.tensors import is_plain
from ..target.describe import Describer
from ..target.exercise import summary
from ..target.observation import Observation, differences
from ..target.subject import Subject, invoke

_MOST_HELD = 256
_MOST_SITES = 16

Site = tuple[str, int]
"""A site is a tensor's spelling and how many like it came before, since Dynamo's own code has no useful lines."""


@dataclass
class _Address:
    site: Site
    stack: tuple[Frame, ...]
    byte: int
    held: HeldMemory


class _Run:
    """Runs one call, and overwrites the memory behind some of the addresses at the moment when it would be freed."""

    def __init__(self, describer: Describer, spoiled: Collection[Site] = (), *, keeps_stacks: bool = False) -> None:
        self._describer, self._spoiled, self._keeps_stacks = describer, spoiled, keeps_stacks
        self._counts: Counter[str] = Counter()
        self._addresses: dict[int, _Address] = {}

    def observe(self, subject: Subject, function: Callable[..., Any]) -> Observation:
        def watched(*args: Any, **kwargs: Any) -> Any:
            try:
                with addresses_taken(self._on_address):
                    return function(*args, **kwargs)
            finally:
                for address in self._addresses.values():
                    address.held.stop()

        with isolation.quiet():
            return subject.observe(watched, subject.calls[0])

    @property
    def by_site(self) -> dict[Site, _Address]:
        return {address.site: address for address in self._addresses.values()}

    @property
    def freed(self) -> dict[Site, _Address]:
        return {site: address for site, address in self.by_site.items() if address.held.is_freed}

    def was_written_after(self, site: Site) -> bool:
        address = self.freed.get(site)
        return address is not None and not memory.holds_only(_as_bytes(address.held), address.byte)

    @never_a_frame
    def _on_address(self, tensor: torch.Tensor, caller: FrameType) -> None:
        is_users = self._describer.owner(caller.f_code.co_filename).can_be_blamed
        if not (is_users and is_plain(tensor) and tensor.numel()):
            return
        if known := self._addresses.get(dispatch.storage_of(tensor)):
            known.held.follow(tensor)
        elif len(self._addresses) < _MOST_HELD:
            site = (spelling := spell(tensor)), self._counts[spelling]
            self._counts[spelling] += 1
            stack = self._describer.stack_beneath(invoke.__code__) if self._keeps_stacks else ()
            byte, held = ZEROS if memory.may_be_index(tensor) else ONES, HeldMemory(tensor, self._on_freed)
            self._addresses[dispatch.storage_of(tensor)] = _Address(site, stack, byte, held)

    def _on_freed(self, held: HeldMemory) -> None:
        for address in self._addresses.values():
            if address.held is held and address.site in self._spoiled:
                synchronize()
                _as_bytes(held).fill_(address.byte)
                synchronize()


def _as_bytes(held: HeldMemory) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=held.storage.device).set_(held.storage)


def dangling(subject: Subject, dynamic: bool | None) -> Iterator[Event]:
    describer = subject.describer
    compiled = torch.compile(subject.target, backend="eager", dynamic=dynamic)
    try:
        with isolation.fresh_dynamo():
            _Run(describer).observe(subject, compiled)  # while it compiles, Dynamo holds tensors too
            plain = _Run(describer)
            found = list(_uses_after_free(subject, compiled, plain))
    except Exception as error:  # the compiled target may raise anything
        yield Unchecked("dangling pointers", f"without fullgraph, the compiled target raises {summary(error)}")
        return
    if len(plain.freed) > _MOST_SITES:
        yield Unchecked("further freed addresses", f"only the first {_MOST_SITES} are tried")
    if len(plain.by_site) >= _MOST_HELD:
        yield Unchecked("further addresses", f"only the first {_MOST_HELD} are followed")
    if not found:
        return
    call, plain = subject.calls[0], _Run(describer, keeps_stacks=True)
    with torch.compiler.set_stance("force_eager"):
        plain.observe(subject, subject.target)
        uncompiled = {address.site for address, _ in _uses_after_free(subject, subject.target, _Run(describer))}
    inputs = as_arguments(subject.named_arguments(call), call.kwargs)
    for address, consequence in found:
        stack = plain.by_site.get(address.site, address).stack
        yield PointerDangled(stack, address.site[0], consequence, address.site in uncompiled, inputs)


def _uses_after_free(subject: Subject, function: Callable[..., Any], plain: _Run) -> Iterator[tuple[_Address, str]]:
    describer = subject.describer
    expected = plain.observe(subject, function)
    tolerance = expected.estimated_tolerance()
    sites = list(plain.freed.items())[:_MOST_SITES]
    together = _Run(describer, [site for site, _ in sites])  # which settles the usual case in one run
    changed = differences(expected, together.observe(subject, function), tolerance)
    if not changed and not any(together.was_written_after(site) for site, _ in sites):
        return
    for site, address in sites:
        spoiled = _Run(describer, [site])
        changed = differences(expected, spoiled.observe(subject, function), tolerance)
        if spoiled.was_written_after(site):
            yield address, "that memory is written again afterwards"
        elif changed and not differences(expected, _Run(describer).observe(subject, function), tolerance):
            yield address, f"{changed[0].what} changes: {changed[0].detail}"
