"""Facts about operators that are registered outside torch."""

import inspect
from typing import Any

import torch
from torch._library.custom_ops import OPDEFS, CustomOpDef
from torch._library.simple_registry import singleton
from torch._ops import OpOverload, OpOverloadPacket
from torch._subclasses.functional_tensor import FunctionalTensorMode

_TORCH_NAMESPACES = ("aten::", "prims::", "prim::")
_SHIPPED_WITH_TORCH = frozenset({
    "_c10d_functional", "_c10d_functional_autograd", "_dtensor", "_inductor_test", "_native", "_native_aot",
    "_quantized", "_test", "aten", "c10d", "c10d_functional", "coor", "debug_mode_ops", "debugprims", "device_mesh",
    "export", "flex_gemm", "flex_lib", "fsdp", "inductor", "inductor_prims", "mempool", "mkl", "mkldnn",
    "mkldnn_prepacked", "onednn", "onnx", "onnx_symbolic", "prepacked", "prim", "prims", "profiler", "quantization",
    "quantized", "quantized_decomposed", "rngprims", "sparse", "static_runtime", "streams", "symm_mem",
})  # fmt: skip


def is_foreign(name: str) -> bool:
    return name.partition("::")[0] not in _SHIPPED_WITH_TORCH


def foreign_ops() -> list[str]:
    return list(filter(is_foreign, torch._C._dispatch_get_all_op_names()))


def name_of(callee: Any) -> str | None:
    """`namespace::name` if this is a custom op, however it was registered."""
    if isinstance(callee, CustomOpDef):
        name = callee._qualname
    elif isinstance(callee, OpOverloadPacket):
        name = callee._qualified_op_name
    elif isinstance(callee, OpOverload):
        name = callee.name()
    else:
        return None
    return None if name.startswith(_TORCH_NAMESPACES) else str(name)


def implementation(op: Any) -> Any:
    """The function under `@custom_op`, or `None` for an op that was registered another way."""
    definition = OPDEFS.get(name_of(op) or "")
    return definition and definition._init_fn


def registered_fake(name: str) -> Any:
    if name in OPDEFS:
        return vars(OPDEFS[name])["_abstract_fn"]
    kernel = singleton.find(name).fake_impl.kernel
    if kernel is None or not inspect.isfunction(kernel.func):
        return None
    # `register_fake` wraps the function in a check of its own.
    return inspect.getclosurevars(kernel.func).nonlocals.get("func", kernel.func)


def constant_arguments(name: str) -> list[str]:
    """Those of a `jit_op` that hold a token, which means something only in this process."""
    return [argument for _, argument in getattr(OPDEFS.get(name), "_constants", ())]


def registered_backward(name: str) -> Any:
    return OPDEFS[name]._backward_fn if name in OPDEFS else None


def has_fake(name: str) -> bool:
    # `custom_op` always registers a fake, which raises until the author supplies one.
    if name in OPDEFS:
        return OPDEFS[name]._abstract_fn is not None
    if singleton.find(name).fake_impl.kernel is not None:
        return True
    try:
        return bool(torch._C._dispatch_has_kernel_for_dispatch_key(name, "Meta"))
    except RuntimeError:  # a packet whose overloads all have names of their own
        return False


def is_traced_into(name: str) -> bool:
    """As a `triton_op` is: the compiler sees what its function does."""
    return name in OPDEFS and FunctionalTensorMode in OPDEFS[name]._torch_dispatch_fns
