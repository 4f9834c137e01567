"""Generates the body of a `jit_op`, which goes from the op's arguments to one launch with only the steps needed."""

import functools
import inspect
import linecache
from collections.abc import Callable, Iterator
from typing import Any

import torch

from .._torch.wrapping import streams
from . import constants, tensors
from .builds import Builds
from .parameters import Parameter, Role
from .plan import SPECIALIZATIONS, Plan


class Body:
    """Generates an op's source. Our names in it start with two underscores, which keeps them apart from the user's."""

    def __init__(self, plan: Plan, builds: Builds) -> None:
        self._plan = plan
        self._names: dict[str, Any] = {
            "__builds": builds, "__ready": builds.ready, "__launch": plan.launch, "__records": constants.RECORDS,
            "__tensors": tensors, "__made_current": streams.made_current, "__streams": streams,
            "__dropped": functools.partial(_check_dropped, plan.op),
        }  # fmt: skip

    def launcher(self) -> Callable[..., Any]:
        return self._define("launch", [*self._preparation(), *self._launch()])

    def preparer(self) -> Callable[..., Any]:
        return self._define("warm_up", [*self._preparation(), *self._constant_checks()])

    def _define(self, name: str, lines: list[str]) -> Callable[..., Any]:
        signature = self._plan.signature
        declared = list(signature.parameters.values())
        bare = inspect.Signature([param.replace(annotation=param.empty, default=param.empty) for param in declared])
        source = f"def {name}{bare}:\n" + "".join(f"    {line}\n" for line in lines)
        file = f"<{self._plan.op} {name}>"
        linecache.cache[file] = (len(source), None, source.splitlines(keepends=True), file)  # for tracebacks
        exec(compile(source, file, "exec"), self._names)
        function: Callable[..., Any] = self._names.pop(name)
        optional = [param for param in declared if param.default is not param.empty]
        function.__defaults__ = tuple(param.default for param in optional if param.kind is not param.KEYWORD_ONLY)
        function.__kwdefaults__ = {param.name: param.default for param in optional if param.kind is param.KEYWORD_ONLY}
        function.__signature__ = signature  # type: ignore[attr-defined]
        for attribute in ("__name__", "__module__", "__doc__"):
            setattr(function, attribute, getattr(self._plan.launch, attribute, name))
        return function

    def _share(self, value: object) -> str:
        name = f"__shared{len(self._names)}"
        self._names[name] = value
        return name

    def _arguments(self) -> Iterator[str]:
        plan = self._plan
        for parameter in plan.arguments:
            name = parameter.name
            if parameter.role is Role.CONSTANT:
                yield f"__record_{name} = __records[{name}]"
                yield f"{name} = __record_{name}.value()"
            elif name in plan.layouts:
                yield f"__given_{name}, {name} = {name}, {self._in_layout(parameter)}"
        yield from self._overlap_check()

    def _outputs(self) -> Iterator[str]:
        for name, (allocate, names) in self._plan.outputs.items():
            yield f"{name} = {self._share(allocate)}({', '.join(names)})"

    def _preparation(self) -> Iterator[str]:
        plan = self._plan
        yield from self._arguments()
        yield from self._outputs()
        yield f"__device = {self._device()}"
        yield f"__key = (__device, {', '.join(self._key())})"
        yield "__kernel, __stream, __current = __ready.get(__key) or __builds.prepare("
        given = ", ".join(f"{name!r}: {self._for_builder(name)}" for name in plan.for_builder)
        # Defaults rather than a closure, which would slow down every use of these variables.
        held = ", ".join(f"{name}={name}" for name in ["__device", *self._variables()])
        records = "".join(f"__record_{found.name}, " for found in plan.constants if found.name in plan.for_builder)
        yield f"    __key, __device, lambda {held}: {{{given}}}, ({records})"
        yield ")"

    def _overlap_check(self) -> Iterator[str]:
        plan = self._plan
        names = [parameter.name for parameter in plan.arguments if parameter.holds_tensors]
        if plan.mutated and plan.layouts:
            pairs = (f"{name!r}: ({'__given_' * (name in plan.layouts)}{name}, {name})" for name in names)
            yield f"if {' or '.join(f'{name} is not __given_{name}' for name in plan.layouts)}:"
            yield f"    __tensors.require_apart({plan.op!r}, {plan.mutated!r}, {{{', '.join(pairs)}}})"

    def _constant_checks(self) -> Iterator[str]:
        for name in (parameter.name for parameter in self._plan.constants):
            yield f"if __record_{name}.content: __record_{name}.require_unchanged({name}, {self._subject(name)})"

    def _write_backs(self) -> Iterator[str]:
        yield from self._constant_checks()
        for name in self._plan.mutated:
            if name in self._plan.layouts:
                yield f"if {name} is not __given_{name}: __tensors.copy_back(__given_{name}, {name})"

    def _subject(self, name: str) -> str:
        return repr(constants.subject_of(self._plan.op, name))

    def _variables(self) -> list[str]:
        return [parameter.name for parameter in self._plan.parameters if parameter.role is not Role.STREAM]

    def _in_layout(self, parameter: Parameter) -> str:
        layout = self._plan.layouts[parameter.name]
        if parameter.role is Role.TENSOR and layout is torch.contiguous_format:
            return f"{parameter.name}.contiguous()"
        return f"__tensors.in_layout({parameter.name}, {self._share(layout)})"

    def _holders(self) -> list[Parameter]:
        """Return the tensor inputs, or the outputs if there are none."""
        inputs = [parameter for parameter in self._plan.parameters if parameter.holds_tensors]
        return inputs or [parameter for parameter in self._plan.parameters if parameter.role is Role.OUTPUT]

    def _device(self) -> str:
        names = [parameter.name for parameter in self._holders()]
        if not names:
            devices = [param.name for param in self._plan.arguments if param.declared.annotation is torch.device]
            return f"{self._share(torch.empty)}(0, device={devices[0]}).device" if devices else "__tensors.device_of()"
        if any(parameter.role is Role.TENSORS for parameter in self._holders()):
            return f"__tensors.device_of({', '.join(names)})"
        return f"({''.join(f'{name} if not {name}.is_cpu else ' for name in names[:-1])}{names[-1]}).device"

    def _key(self) -> Iterator[str]:
        plan = self._plan
        for parameter in plan.parameters:
            name, traits = parameter.name, ["{0}.dtype"]
            if plan.specialize or name in plan.inspected:
                traits.append(SPECIALIZATIONS[plan.specialize] if plan.specialize else "__tensors.layout_of({0})")
            if parameter.role in (Role.TENSOR, Role.OUTPUT):
                yield from (trait.format(name) for trait in traits)
            elif parameter.role is Role.TENSORS:
                yield f"__tensors.each(lambda t: ({', '.join(traits).format('t')}), {name})"
            elif name in plan.for_builder and parameter.role is Role.CONSTANT:
                yield f"__record_{name}.key_for({name}, {self._share(plan.for_builder[name])}, {self._subject(name)})"
            elif name in plan.for_builder and parameter.role is Role.SCALAR:
                is_exact = parameter.declared.annotation in (int, bool, str, torch.dtype)
                yield name if is_exact else f"{self._share(repr)}({name})"  # also for NaN, -0.0 and lists
        yield from (f"{self._share(link.content)}()" for link in plan.links)

    def _for_builder(self, name: str) -> str:
        plan = self._plan
        role = next((parameter.role for parameter in plan.parameters if parameter.name == name), None)
        if role is Role.STREAM:
            return "__streams.stream_reader(__device)()"
        # Some compilers, such as FlyDSL's, launch the kernel once as they build it.
        if name in plan.mutated or name in plan.outputs:
            return f"__tensors.scratch({name})"
        if role:
            return name
        return {
            "device": "__device",
            "dtype": f"__tensors.dtype_of({', '.join(parameter.name for parameter in self._holders())})",
            "links": self._share(tuple(link.path for link in plan.links)),
        }[name]

    def _launch(self) -> Iterator[str]:
        plan = self._plan
        passed = ["__kernel"] * plan.takes_kernel + [
            f"{param.name}=" * param.is_keyword_only + ("__stream()" if param.role is Role.STREAM else param.name)
            for param in plan.parameters
        ]
        call = f"__result = __launch({', '.join(passed)})"
        names = [parameter.name for parameter in plan.constants]
        for name in names:
            yield f"__shared_{name} = __record_{name}.shared and __record_{name}.shared()"
            yield f"if __shared_{name}: __before_{name} = __shared_{name}.values()"
        yield "if __current is None or __current() == __device.index:"
        yield f"    {call}"
        yield "else:"
        yield "    with __made_current(__device):"
        yield f"        {call}"
        for name in names:
            yield f"if __shared_{name}: __shared_{name}.require_unchanged(__before_{name}, {self._subject(name)})"
        yield from self._write_backs()
        if plan.returned:
            yield f"if __result is not None: __dropped(__result, {', '.join(plan.returned)})"
        yield f"return {', '.join(plan.outputs) or 'None'}" if plan.returned else "return __result"


def _check_dropped(op: str, result: object, *returned: Any) -> None:
    """Raise if the launch returned a new tensor, which would be lost. It may return what it wrote, or a status."""
    storages = {tensor.untyped_storage().data_ptr() for tensor in tensors.leaves(returned)}
    for value in tensors.leaves(result):
        if isinstance(value, torch.Tensor) and value.untyped_storage().data_ptr() not in storages:
            raise RuntimeError(
                f"{op}: the function returned a new tensor, but the op returns its `outputs` and `returns` instead. "
                "Write into those, or remove them and give a `fake`."
            )
