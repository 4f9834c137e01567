"""Answers questions about the trace that Dynamo has made so far."""

import re
from collections.abc import Callable, Iterable, Iterator
from types import CodeType, ModuleType
from typing import Any

import torch

from ...model.log import may_raise
from . import guards

Place = tuple[int, str | None]
"""Holds the `id` of an object, and the name of one of its attributes or `None` for all of it."""


class Trace:
    def __init__(self, translator: Any) -> None:
        self.translator, self.output = translator, translator.output

    @property
    def variables(self) -> guards.Locals:
        variables: guards.Locals = self.output.local_scope
        return variables

    @property
    def is_export(self) -> bool:
        """Return whether this is an export. `torch.compiler.is_exporting` misses a strict one in torch 2.7."""
        return bool(self.output.export)

    def for_this_attempt(self, name: str) -> dict[Any, Any]:
        """Return a dict that lasts until Dynamo finishes or restarts its analysis of the frame."""
        return vars(self.output).setdefault(f"compilecheck_{name}", {})  # type: ignore[no-any-return]

    def for_this_compile(self, name: str) -> dict[Any, Any]:
        """Return a dict that also lasts through restarts."""
        return vars(self.output.root_tx.speculation_log).setdefault(f"compilecheck_{name}", {})  # type: ignore[no-any-return]

    def caller_of(self, code: CodeType) -> Any:
        """Return Dynamo's translator for the frame that called this code, or for the outermost one."""
        translator = self.translator
        while translator.f_code is not code:
            translator = translator.parent
        return getattr(translator, "parent", None) or translator

    def guard(self, holds: guards.Holds, text: str) -> None:
        guards.install(self.output, holds, text)

    def reaches_this_point(self) -> guards.Holds:
        return guards.reaches_this_point(self.output)

    def when_graph_ends(self, action: Callable[[], None]) -> None:
        self.output.add_graph_finalizer(lambda module: action())

    def bytecode_loads(self, attribute: str) -> Callable[[], bool]:
        """Return a function that tells, after the compile, whether the frame's new code loads this attribute."""
        instructions = self.output.output_instructions
        return lambda: any(isinstance(found.argval, str) and found.argval == attribute for found in instructions)

    def pending_writes(self) -> dict[Place, str]:
        """Return what the traced code has assigned or changed, with a name for each. It happens after the graph."""
        from torch._dynamo import variables

        effects, writes = self.output.side_effects, {}
        for identity, variable in effects.id_to_variable.items():
            if variable.source is None or not effects.is_modified(variable):
                continue
            label, names = label_of(variable.source), effects.store_attr_mutations.get(variable)
            if isinstance(variable, variables.NewGlobalVariable):
                writes.update({(id(self.output.global_scope), name): name for name in names})
            elif isinstance(variable, variables.CellVariable) or not names:
                writes[identity, None] = label
            else:
                owner = getattr(variable, "value", None)
                owners = (identity, id(vars(owner))) if isinstance(owner, ModuleType) else (identity,)
                writes.update({(found, name): f"{label}.{name}" for found in owners for name in names})
        for value, label in self._written_inputs():
            writes[id(value), None] = label
        return writes

    def written_tensor(self, tensors: Iterable[Any]) -> str | None:
        """Return the name of an input that the graph writes, if it shares memory with one of these tensors."""
        storages = set(map(_storage, tensors))
        written = ((value, label) for value, label in self._written_inputs() if isinstance(value, torch.Tensor))
        return next((label for value, label in written if _storage(value) in storages), None) if storages else None

    def reads(self) -> dict[Place, str]:
        """Return the attributes, items, containers and tensors that the traced code has read, with their names."""
        from torch._dynamo import variables

        reads: dict[Place, str] = {}
        for identity, variable in self.output.side_effects.id_to_variable.items():
            if variable.source and not isinstance(variable, variables.UserDefinedObjectVariable):
                reads[identity, None] = label_of(variable.source)
        for source in guards.guarded_sources(self.output):
            with may_raise("Reading a guarded value"):  # not every source is an expression
                if isinstance(name := getattr(source, "member", None) or getattr(source, "index", None), str):
                    reads[id(self.evaluate(source.base)), name] = label_of(source)
                if isinstance(value := self.evaluate(source), torch.Tensor):
                    reads[id(value), None] = label_of(source)
        return reads

    def evaluate(self, source: Any) -> Any:
        return guards.reader(self.output, source)(self.variables)

    def _written_inputs(self) -> Iterator[tuple[Any, str]]:
        from torch._dynamo.source import NumpyTensorSource

        for tracked in self.output.tracked_fakes:
            fake, source = tracked.fake, tracked.source
            if isinstance(fake, torch.Tensor) and not fake.is_inference() and fake._version:
                source = source.base if isinstance(source, NumpyTensorSource) else source
                yield self.evaluate(source), label_of(source)


def label_of(source: Any) -> str:
    """Return a source as the program would write it."""
    name = getattr(source, "local_name", None)
    return name or re.sub(r"\b[LG]\['(?:__import_)?(\w+)'\]", r"\1", guards.name_of(source)).replace("_dot_", ".")


def is_being_traced() -> bool:
    """Return whether an op that is called now may end up in a graph that Dynamo does not make."""
    return bool(
        torch._C._len_torch_dispatch_stack()
        or torch.compiler.is_compiling()
        or _is_fx_tracing()
        or torch._C._is_tracing()
    )


def _is_fx_tracing() -> bool:
    """Return whether FX is tracing. torch's public function for this logs a warning in some releases."""
    module = torch.fx._symbolic_trace
    return bool(module._get_is_fx_tracing() if hasattr(module, "_get_is_fx_tracing") else module._is_fx_tracing_flag)


def _storage(tensor: Any) -> int:
    return int(tensor.untyped_storage()._cdata) if torch._C._has_storage(tensor) else id(tensor)


def version_of(tensor: torch.Tensor) -> int:
    """Return the count of in-place writes that autograd keeps."""
    return int(tensor._version)
