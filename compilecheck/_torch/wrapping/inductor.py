"""Two additions to inductor, made when one of our ops is first traced. Graphs without such an op see neither."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._ops import OpOverload, OpOverloadPacket

Digest = Callable[[str], str | None]
"""From the name of an op to a hash of its definition, or `None` for an op that is not ours."""


def extend(digest: Digest) -> None:
    _extend_cache_keys(digest)
    _shorten_calls()


@functools.cache
def _extend_cache_keys(digest: Digest) -> None:
    """The keys of inductor's and AOTAutograd's caches are a pickle of these details, which know an op only by name."""
    from torch._inductor.codecache import FxGraphHashDetails

    initialize = FxGraphHashDetails.__init__

    @functools.wraps(initialize)
    def extended(details: Any, gm: Any, *args: Any, **kwargs: Any) -> None:
        initialize(details, gm, *args, **kwargs)
        if ours := [(name, found) for name in sorted(set(_ops_in(gm))) if (found := digest(name))]:
            details.compilecheck_ops = ours

    FxGraphHashDetails.__init__ = extended


@functools.cache
def _shorten_calls() -> None:
    """`torch.ops.a.b.default(...)` costs more than our whole call, so generated code looks it up only once."""
    from torch._inductor.codegen.wrapper import PythonWrapperCodegen
    from torch._inductor.virtualized import V

    generate = getattr(PythonWrapperCodegen, "generate_fallback_kernel", None)
    if generate is None:
        return

    @functools.wraps(generate)
    def extended(wrapper: Any, node: Any, *args: Any, **kwargs: Any) -> Any:
        op = node.op_overload
        is_ours = isinstance(op, OpOverload) and getattr(op._op, "__name__", None) == "fast_call"
        is_python = not V.graph.cpp_wrapper and not getattr(V.graph, "fx_wrapper", False)
        if is_ours and is_python and node.python_kernel_name == f"torch.ops.{op}":
            # With the lengths, `a_b::c`, `a::b_c` and `a::b.c` get different names.
            lengths = f"{len(op.namespace)}_{len(op._opname)}"
            node.python_kernel_name = f"{op.namespace}_{op._opname}_{op._overloadname}_{lengths}"
            wrapper.add_import_once(f"{node.python_kernel_name} = torch.ops.{op}._op")
        return generate(wrapper, node, *args, **kwargs)

    PythonWrapperCodegen.generate_fallback_kernel = extended


def _ops_in(module: Any) -> Iterator[str]:
    for part in module.modules() if module is not None else ():
        for node in part.graph.nodes if isinstance(part, torch.fx.GraphModule) else ():
            for value in (node.target, *node.args):  # a mutating op becomes an argument of `auto_functionalized`
                if name := name_of(value):
                    yield name


def name_of(value: object) -> str | None:
    if isinstance(value, OpOverload):
        return str(value._schema.name)
    return str(value._qualified_op_name) if isinstance(value, OpOverloadPacket) else None
