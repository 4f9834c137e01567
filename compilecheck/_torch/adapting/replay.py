"""Computes the real values of nodes in the graph that Dynamo is building, and reads the symbols in their sizes."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import torch
from torch.fx import Node
from torch.utils import _pytree

from ...model.log import may_raise
from .runtime import copy_of, marked_like

Size: TypeAlias = "int | torch.SymInt"
_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_SIZE_WITHOUT_A_HINT = 8


def real_values(output: Any, wanted: Sequence[Node]) -> list[Any]:
    """Run the graph so far on copies of its inputs. Made-up values stand in for a node that cannot be run."""
    tracers = [output.current_tracer]
    while tracers[0].parent is not None:
        tracers.insert(0, tracers[0].parent)
    outer = {inner.node: proxy.node for tracer in tracers for proxy, inner in tracer.lifted_freevars.items()}
    nodes = [node for tracer in tracers for node in tracer.graph.nodes if node.op.startswith("call")]
    kept = {*wanted, *outer.values()}
    last_users = {used: node for node in nodes for used in node.all_input_nodes if used not in kept}
    values: dict[Node, Any] = {}

    def value_of(node: Node) -> Any:
        if node not in values:
            values[node] = value_of(outer[node]) if node in outer else _input(output, node)
        return values[node]

    with torch.no_grad():
        for node in nodes:
            values[node] = _run(node, *torch.fx.node.map_arg((node.args, node.kwargs), value_of))
            for used in node.all_input_nodes:
                if last_users.get(used) is node:
                    del values[used]
        return list(map(value_of, wanted))


def _input(output: Any, node: Node) -> Any:
    fake = node.meta.get("example_value")
    if isinstance(fake, _SYMBOLIC) or (node.op == "placeholder" and "grapharg" not in node.meta):
        return _made_up(fake)
    value = node.meta["grapharg"].example if node.op == "placeholder" else output.nn_modules[node.target]
    is_left_alone = isinstance(value, torch.nn.Parameter) and writes_to(fake) == 0
    return marked_like(value, copy_of(value)) if isinstance(value, torch.Tensor) and not is_left_alone else value


def _run(node: Node, args: Any, kwargs: Any) -> Any:
    fake, target = node.meta.get("example_value"), node.target
    is_mutation = fake is None and any(isinstance(arg, torch.Tensor) for arg in _pytree.tree_leaves((args, kwargs)))
    # The others switch modes, which are already as they are at the end of the graph.
    computes = is_mutation or any(isinstance(leaf, (torch.Tensor, *_SYMBOLIC)) for leaf in _pytree.tree_leaves(fake))
    communicates = "c10d" in str(target) or "distributed" in str(getattr(target, "__module__", ""))
    if computes and not communicates:
        with may_raise(node.name):  # it may need a mode or a context that only the whole graph sets up
            value = (
                getattr(args[0], target)(*args[1:], **kwargs) if isinstance(target, str) else target(*args, **kwargs)
            )
            return value.to(fake.dtype) if isinstance(fake, torch.Tensor) else value
    return _made_up(fake)


def _made_up(fake: Any) -> Any:
    def real(leaf: Any) -> Any:
        if not isinstance(leaf, torch.Tensor):
            return hint_of(leaf) if isinstance(leaf, _SYMBOLIC) else leaf
        make = torch.rand if leaf.is_floating_point() else torch.zeros
        return make([hint_of(size) for size in leaf.shape], device=leaf.device).to(leaf.dtype)

    return _pytree.tree_map(real, fake)


def writes_to(fake: torch.Tensor) -> int | None:
    """Return how often the graph has written to a tensor so far. torch 2.7 does not count that in inference mode."""
    return None if fake.is_inference() else int(fake._version)


def hint_of(number: Any) -> Any:
    if not isinstance(number, _SYMBOLIC):
        return number
    return _SIZE_WITHOUT_A_HINT if number.node.hint is None else number.node.hint


def depends_on_values(size: Size) -> bool:
    return isinstance(size, torch.SymInt) and size.node.hint is None


def is_symbolic(size: Size) -> bool:
    return isinstance(size, torch.SymInt) and bool(size.node.expr.free_symbols)


def are_one_symbol(first: Size, second: Size) -> bool:
    expressions = [size.node.expr for size in (first, second) if isinstance(size, torch.SymInt) and is_symbolic(size)]
    return len(expressions) == 2 and bool(expressions[0] == expressions[1])


def with_other_symbols(sizes: Sequence[Size], real: Sequence[int], grow: Any) -> Iterator[list[int]]:
    """Yield the sizes with one symbol after another at larger values. Symbols that are equal now grow together."""
    expressions = [size.node.expr if isinstance(size, torch.SymInt) else None for size in sizes]
    values = {
        expression: value
        for expression, value in zip(expressions, real, strict=True)
        if getattr(expression, "is_Symbol", False)
    }
    groups = defaultdict(list)
    for symbol, value in values.items():
        groups[value].append(symbol)
    for value, symbols in groups.items():
        for larger in grow(value):
            changed = values | dict.fromkeys(symbols, larger)
            results = [
                size if found is None else found.xreplace(changed)
                for found, size in zip(expressions, real, strict=True)
            ]
            with contextlib.suppress(TypeError):  # a symbol appears only within expressions
                yield list(map(int, results))
