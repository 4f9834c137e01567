"""Looks up facts about ops that are registered outside torch."""

import contextlib
import functools
import inspect
import os
import re
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch._library.custom_ops import OPDEFS, CustomOpDef
from torch._library.simple_registry import singleton
from torch._ops import OpOverload, OpOverloadPacket
from torch._subclasses.functional_tensor import FunctionalTensorMode

from .wrapping.schemas import name_of_op

_TORCH_NAMESPACES = ("aten::", "prims::", "prim::")
_TORCH_FOLDER = os.path.join(os.path.dirname(torch.__file__), "")
_UNKNOWN_PLACES = ("/dev/null", os.path.join(_TORCH_FOLDER, "library.py"))
"""torch 2.7 records no file for a `Library`, and `torch.library.define` records its own."""
_NAMESPACES_OF_PYTHON_LIBRARIES = frozenset({
    "_c10d_functional", "_dtensor", "_inductor_test", "c10d_functional", "coor", "debugprims", "device_mesh", "export",
    "fsdp", "inductor", "prims", "quantized_decomposed", "rngprims", "symm_mem",
})  # fmt: skip
"""torch defines ops from Python in these namespaces. They decide only where no file was recorded."""


def is_foreign(name: str) -> bool:
    """Return whether the op was registered by anything but torch. A user's op may be in one of torch's namespaces."""
    if name.startswith(_TORCH_NAMESPACES):
        return False
    if definition := OPDEFS.get(name):
        return str(getattr(definition._init_fn, "__module__", None)).partition(".")[0] != "torch"
    return not _is_defined_by_torch(name)


@functools.cache
def _is_defined_by_torch(name: str) -> bool:
    file = file_of(name)
    if file is None:  # a packet whose overloads all have names, or an op of TorchScript's
        overloads = (found for found in torch._C._dispatch_get_all_op_names() if found.partition(".")[0] == name)
        return all(_is_defined_by_torch(found) for found in overloads if found != name)
    if file in _UNKNOWN_PLACES:
        return name.partition("::")[0] in _NAMESPACES_OF_PYTHON_LIBRARIES
    return file.startswith((_TORCH_FOLDER, *_source_folders()))


def file_of(name: str) -> str | None:
    found = re.search(r"^debug: registered at (.*):\d+$", torch._C._dispatch_dump(name), re.MULTILINE)
    return found and found[1]


@functools.cache
def _source_folders() -> tuple[str, ...]:
    """Return where torch's C++ sources were when it was built."""
    root = (file_of("quantized::add") or "").partition("aten/src/")[0]
    return tuple(f"{root}{folder}/" for folder in ("aten", "build", "c10", "caffe2", "torch"))


def foreign_ops() -> list[str]:
    return list(filter(is_foreign, torch._C._dispatch_get_all_op_names()))


@contextlib.contextmanager
def shown_to_the_profiler() -> Iterator[None]:
    """Send each call of a `custom_op` through the C++ dispatcher. torch 2.16's shortcut is hidden from the profiler."""
    with contextlib.ExitStack() as stack:
        for definition in list(OPDEFS.values()):
            if handle := getattr(definition._opoverload, "_cpp_dispatch_handle", None):
                fast = getattr(definition, "_fast", None)  # our fast path leaves a profiled call to its `dispatch`
                owner, name = (fast, "dispatch") if fast else (definition._opoverload, "_op")
                stack.enter_context(mock.patch.object(owner, name, handle))
        yield


def name_of(callee: Any) -> str | None:
    """Return `namespace::name` if this is a custom op, however it was registered."""
    name = name_of_op(callee)
    return None if name and name.startswith(_TORCH_NAMESPACES) else name


def takes_tensors(name: str) -> bool:
    """Return whether an overload of the op has a tensor among its arguments."""
    schemas = torch._C._jit_get_schemas_for_operator(name)
    return any("Tensor" in str(argument.type) for schema in schemas for argument in schema.arguments)


def implementation(op: Any) -> Any:
    """Return the function under `@custom_op`, or `None` for an op that was registered another way."""
    definition = OPDEFS.get(name_of(op) or "")
    return definition and definition._init_fn


def body_of(name: str) -> Any:
    """Return the function that the user has decorated to make this op, if there is one."""
    definition = OPDEFS.get(name)
    return definition and getattr(getattr(definition, "_plan", None), "launch", definition._init_fn)


def functions_of(value: object) -> dict[str, Any]:
    """Return the functions that run when this op does, or none for a value that is no op from a decorator."""
    is_op = isinstance(value, CustomOpDef | OpOverload | OpOverloadPacket)
    if not (is_op and (definition := OPDEFS.get(name_of(value) or ""))):
        return {}
    launch = body_of(definition._qualname)
    return {"kernel": launch, "backward": definition._backward_fn, "setup_context": definition._setup_context_fn}


def registered_fake(name: str) -> Any:
    if name in OPDEFS:
        return vars(OPDEFS[name])["_abstract_fn"]
    kernel = singleton.find(name).fake_impl.kernel
    if kernel is None or not inspect.isfunction(kernel.func):
        return None
    # `register_fake` wraps the function in a check of its own.
    return inspect.getclosurevars(kernel.func).nonlocals.get("func", kernel.func)


def missing_defaults(name: str) -> dict[str, str]:
    """Return the parameters that the fake requires, though the dispatcher leaves out an argument that has its default.

    Each comes with the source code of that default.
    """
    namespace, _, rest = name.partition("::")
    packet = getattr(getattr(torch.ops, namespace), rest.partition(".")[0])
    op = getattr(packet, rest.partition(".")[2] or "default", None)
    if op is None or not inspect.isfunction(fake := registered_fake(name)):
        return {}
    parameters = inspect.signature(fake).parameters
    positional = [known for known in parameters.values() if known.kind <= known.POSITIONAL_OR_KEYWORD]
    written = inspect.signature(body).parameters if (body := body_of(name)) else {}
    missing = {}
    for at, argument in enumerate(op._schema.arguments):
        parameter = parameters.get(argument.name) if argument.kwarg_only else next(iter(positional[at:]), None)
        if argument.has_default_value() and parameter and parameter.default is parameter.empty:
            missing[parameter.name] = repr(getattr(written.get(argument.name), "default", argument.default_value))
    return missing


def constant_arguments(name: str) -> list[str]:
    """Return the arguments of a `jit_op` that hold a token, which means something only in this process."""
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
    """Return whether the compiler traces into the op's function, as it does for a `triton_op`."""
    return name in OPDEFS and FunctionalTensorMode in OPDEFS[name]._torch_dispatch_fns
