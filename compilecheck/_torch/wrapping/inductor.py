"""Shortens the calls of our ops in the code that inductor generates."""

import functools
from typing import Any

from torch._ops import OpOverload


@functools.cache
def shorten_calls() -> None:
    """Make generated code look up `torch.ops.a.b.default` only once, since that costs more than our whole call."""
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
