"""Turns a call that Dynamo is tracing into plain data and a node of its graph, and the node's outputs into a result."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch._dynamo import variables
from torch._dynamo.exc import RestartAnalysis
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.variables.builder import SourcelessBuilder, VariableBuilder, wrap_fx_proxy

from ...model.errors import CannotAdapt
from ..wrapping.trace import Trace
from . import ops, replay
from .templates import Held, Kind, Nested, Slot, is_container

Variable = Any
_PLAIN = (torch.Tensor, torch.nn.Parameter)
_first_floats: dict[tuple[str, int], float] = {}


def variable_for(tx: Any, value: object, source: Any = None) -> Variable:
    return VariableBuilder(tx, source)(value) if source else SourcelessBuilder.create(tx, value)


class TracedCall:
    """A call of a function, or of a Function's `apply`. `lower` has to come before the other methods."""

    def __init__(
        self, translator: Any, function: Any, args: Sequence[Variable], kwargs: Mapping[str, Variable]
    ) -> None:
        self.translator, self.function, self.args, self.kwargs = translator, function, args, kwargs
        self.trace = Trace(translator)
        self.modules: list[tuple[Held, Nested]] = []
        """Each module among the arguments, with the template of a dict of its parameters and buffers."""
        self.tensors: list[Variable] = []
        self._integers: list[Variable] = []
        self._floats = 0

    @property
    def name(self) -> str:
        name = getattr(self.function, "__qualname__", None) or type(self.function).__qualname__
        return f"{getattr(self.function, '__module__', None)}.{name}"

    @property
    def fakes(self) -> list[torch.Tensor]:
        return [variable.as_proxy().node.meta["example_value"] for variable in self.tensors]

    @property
    def inputs(self) -> tuple[bool, ...]:
        """For each tensor, whether the op gets the program's own, whose memory compiled code never reuses."""
        nodes = ((variable.source, variable.as_proxy().node) for variable in self.tensors)
        return tuple(
            bool(source)
            and node.op in ("placeholder", "get_attr")
            and replay.writes_to(node.meta["example_value"]) == 0
            for source, node in nodes
        )

    @property
    def integers(self) -> list[torch.SymInt]:
        return [variable.sym_num for variable in self._integers]

    @property
    def may_be_recomputed(self) -> bool:
        """Whether the backward may run the call again, as it does inside a checkpoint."""
        output = self.trace.output
        return output.current_tracer is not output.root_tracer or torch._functorch.config.activation_memory_budget < 1

    def lower(self) -> Nested:
        """Return the template of `(args, kwargs)`, and guard all that is constant in it."""
        keywords = Nested(dict, tuple(map(self._lowered, self.kwargs.values())), tuple(self.kwargs))
        return Nested(tuple, (Nested(tuple, tuple(map(self._lowered, self.args))), keywords))

    def items_of(self, sequence: Variable) -> list[Variable]:
        return list(self._traced(list, sequence).items)

    def entries_of(self, mapping: Variable) -> dict[Any, Variable]:
        keys = self.items_of(mapping)
        return {
            key.as_python_constant(): mapping.call_method(self.translator, "__getitem__", [key], {}) for key in keys
        }

    def _lowered(self, variable: Variable) -> Any:
        variable = variable.realize()
        if isinstance(variable, variables.SymNodeVariable):
            if isinstance(variable.sym_num, torch.SymFloat) and self._changes(variable.sym_num):
                return dataclasses.replace(self._slot_for(self._traced(_as_tensor, variable)), kind=Kind.FLOAT)
            if not isinstance(variable.sym_num, torch.SymInt):
                return variable.evaluate_expr(self.trace.output)
            self._integers.append(variable)
            return Slot(Kind.INTEGER, len(self._integers) - 1)
        if isinstance(variable, variables.TensorVariable):
            return self._slot_for(variable)
        if isinstance(variable, variables.ConstantVariable):
            return variable.as_python_constant()
        try:
            kind = variable.python_type()
        except NotImplementedError:
            kind = object
        if kind is dict:
            entries = self.entries_of(variable)
            return Nested(dict, tuple(map(self._lowered, entries.values())), tuple(entries))
        if is_container(kind):
            return Nested(kind, tuple(map(self._lowered, self.items_of(variable))))
        if variable.source and not isinstance(variable, variables.UserMethodVariable):
            install_guard(variable.source.make_guard(GuardBuilder.ID_MATCH))
            held = Held(self.trace.evaluate(variable.source))
            if isinstance(held.get(), torch.nn.Module):
                self._add_module(held, variable)
            return held
        if variable.is_python_constant() and not isinstance(variable, variables.UserDefinedObjectVariable):
            return variable.as_python_constant()
        raise CannotAdapt(self.name, f"it takes a `{kind.__name__}` that exists only while Dynamo traces")

    def _changes(self, number: torch.SymFloat) -> bool:
        """Return whether this argument has had another value. Under `dynamic=True` a fixed float is symbolic too."""
        self._floats += 1
        first = _first_floats.setdefault((self.name, self._floats), number.node.hint)
        return number.node.hint is None or bool(first != number.node.hint)

    def _slot_for(self, variable: Variable) -> Slot:
        is_array, node = isinstance(variable, variables.NumpyNdarrayVariable), variable.as_proxy().node
        fake = node.meta["example_value"]
        is_plain = is_array or (
            variable.python_type() in _PLAIN and fake.layout is torch.strided and not fake.is_nested
        )
        if not is_plain or torch._C._functorch.is_functorch_wrapped_tensor(fake):
            raise CannotAdapt(self.name, "it takes a sparse, nested or subclassed tensor, or one under `torch.func`")
        nodes = [known.as_proxy().node for known in self.tensors]
        if node not in nodes:
            self.tensors.append(variable)
        return Slot(Kind.ARRAY if is_array else Kind.TENSOR, [*nodes, node].index(node))

    def _add_module(self, held: Held, variable: Variable) -> None:
        def attribute(owner: Variable, name: str) -> Variable:
            return self._traced(getattr, owner, variables.ConstantVariable.create(name))

        module = held.get()
        structure = _structure_of(module)
        self.trace.guard(lambda _: _structure_of(held.get()) == structure, f"{held} has the same parts and modes")
        named = (*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False))
        names = tuple(name for name, _ in named)
        slots = (self._lowered(functools.reduce(attribute, name.split("."), variable)) for name in names)
        self.modules.append((held, Nested(dict, tuple(slots), names)))

    def real_arguments(self) -> tuple[list[torch.Tensor], list[int]]:
        """Return the values that the tensors and the integers have in the call that is being compiled."""
        nodes = [variable.as_proxy().node for variable in (*self.tensors, *self._integers)]
        values = replay.real_values(self.trace.output, nodes)
        return values[: len(self.tensors)], values[len(self.tensors) :]

    def is_saved_for_backward(self, index: int) -> bool:
        """Return whether an earlier operation's backward needs the memory of this tensor."""
        storage = self.fakes[index].untyped_storage()
        values = (node.meta.get("example_value") for node in self.trace.output.current_tracer.graph.nodes)
        backwards = [value.grad_fn for value in values if isinstance(value, torch.Tensor) and value.grad_fn]
        saved = (getattr(node, name) for node in backwards for name in dir(node) if name.startswith("_saved_"))
        return any(isinstance(value, torch.Tensor) and value.untyped_storage() is storage for value in saved)

    def add_op(self, key: str, *, suits_cuda_graphs: bool, remembers: bool) -> list[Variable]:
        """Add the op to the graph, and return its outputs. With `remembers`, a recompute gets the first result."""
        tx, output = self.translator, self.trace.output
        calls = self.trace.for_this_attempt("adapted_calls")
        calls[serial := len(calls)] = key  # the compiler would merge two calls that look the same
        memo = None
        if remembers:  # a tensor that is made outside any checkpoint is saved, and not recomputed
            memo = output.root_tracer.create_proxy("call_function", ops.NEW_MEMO, (serial,), {})
            with tx.fake_mode:
                memo.node.meta["example_value"] = ops.new_token()
        proxies = ([variable.as_proxy() for variable in group] for group in (self.tensors, self._integers))
        proxy = output.create_proxy("call_function", ops.FORWARD[suits_cuda_graphs], (*proxies, key, serial, memo), {})
        return self.items_of(wrap_fx_proxy(tx, proxy))

    def allow_sizes_from_values(self) -> None:
        shape_env = self.trace.output.shape_env
        shape_env.settings = dataclasses.replace(shape_env.settings, allow_dynamic_output_shape_ops=True)

    def write(self, index: int, values: Variable, *, is_tracked: bool) -> Variable:
        """Copy values into an argument, and return that. `is_tracked` says whether autograd is to see the write."""
        self._traced(_copy if is_tracked else _copy_unseen, self.tensors[index], values)
        return self.tensors[index]

    @property
    def earlier_refusal(self) -> CannotAdapt | None:
        return self.trace.for_this_compile("refused").get(self.function)

    def refuse_if_written(self, tensors: Sequence[Variable], refusal: CannotAdapt) -> None:
        """If the rest of the graph writes to one of the tensors, trace again and refuse the call."""
        fakes = [variable.as_proxy().node.meta["example_value"] for variable in tensors]
        versions = list(map(replay.writes_to, fakes))
        if fakes:
            self.refuse_at_the_end(lambda: None in versions or versions != list(map(replay.writes_to, fakes)), refusal)

    def refuse_at_the_end(self, is_wrong: Callable[[], bool], refusal: CannotAdapt) -> None:
        def check() -> None:
            if is_wrong():
                self.trace.for_this_compile("refused")[self.function] = refusal
                self.translator.speculation_log.clear()
                raise RestartAnalysis(restart_reason=str(refusal))

        self.trace.when_graph_ends(check)

    def lifted(self, template: Any, tensors: Sequence[Variable]) -> Variable:
        """Return Dynamo's variable for a result."""
        if type(template) is Slot:
            tensor = tensors[template.index]
            return tensor if template.kind is Kind.TENSOR else tensor.call_method(self.translator, "numpy", [], {})
        if type(template) is not Nested:
            return variable_for(self.translator, template)
        items = [self.lifted(item, tensors) for item in template.items]
        if hasattr(template.kind, "_fields"):
            return self._traced(template.kind, *items)
        items_together = variables.TupleVariable(items)
        if template.kind is dict:
            return self._traced(_as_dict, self.lifted(Nested(tuple, template.keys), ()), items_together)
        return self._traced(template.kind, items_together)

    def _traced(self, function: Callable[..., Any], *args: Variable) -> Variable:
        return variable_for(self.translator, function).call_function(self.translator, list(args), {})


def _as_tensor(number: float) -> torch.Tensor:
    return torch.ones((), dtype=torch.float64, device="cpu") * number


def _structure_of(module: torch.nn.Module | None) -> object:
    """Return what decides which of its tensors a module's code uses."""
    return module is not None and [
        (name, part.training, [key for key, tensor in (part._parameters | part._buffers).items() if tensor is not None])
        for name, part in module.named_modules()
    ]


def _copy(tensor: torch.Tensor, values: torch.Tensor) -> None:
    tensor[...] = values


def _copy_unseen(tensor: torch.Tensor, values: torch.Tensor) -> None:
    with torch.no_grad():
        tensor[...] = values


def _as_dict(keys: Sequence[object], values: Sequence[object]) -> dict[object, object]:
    return {key: values[at] for at, key in enumerate(keys)}
