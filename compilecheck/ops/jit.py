"""Defines `jit_op`, which makes a custom op of a kernel from another compiler."""

import functools
import operator
import os
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import FunctionType
from typing import Any, Literal

import torch

from .._torch.own_code import never_a_frame
from .._torch.wrapping.definition import DeviceTypes
from .._torch.wrapping.schemas import as_dispatched
from .._torch.wrapping.trace import is_being_traced
from . import builder_tensors, constants, device_kernels, like, pickling, tensors
from .body import Body
from .builds import Builds, Hook
from .constant_parameters import ConstantParameter, TracedUses
from .custom import Function, Op, homes_of
from .keys.code_state import CodeState
from .keys.kinds import MISSING
from .keys.state import State
from .keys.trees import holds_a_tensor
from .keys.uses import WHOLE, Uses, uses_in, uses_of_parameter
from .parameters import Parameter
from .plan import Layouts, Link, Names, Plan, make_plan

Path = str | os.PathLike[str]
_NO_KERNEL: Any = object()


class JitOp(Op):
    """`jit_op` returns this op. Functions that are registered on it get each constant's value, never its token."""

    def _adopt(self, plan: Plan, builds: Builds, prepare: Function) -> None:
        self._plan, self._builds, self._prepare = plan, builds, prepare
        places = {parameter.name: at for at, parameter in enumerate(plan.arguments)}
        self._constants = tuple((places[parameter.name], parameter.name) for parameter in plan.constants)
        self._constant_parameters = tuple(
            (places[parameter.name], self._constant_parameter(parameter)) for parameter in plan.constants
        )
        self._fake_uses: dict[str, Uses] = {}
        self._autograd: tuple[Function, ...] = ()
        outputs = list(plan.outputs)
        self._output_count = len(outputs)
        # For each returned value, its place among the outputs and no name, or its place and name as an argument.
        self._returned = tuple(
            (outputs.index(name), "") if name in outputs else (places[name], name) for name in plan.returned
        )
        if outputs:
            self.register_fake(tuple(_by_name(*allocator) for allocator in plan.outputs.values()))
            self._fake_uses = {name: WHOLE for _, names in plan.outputs.values() for name in names}

    def _constant_parameter(self, parameter: Parameter) -> ConstantParameter:
        plan, name = self._plan, parameter.name
        default = MISSING if parameter.declared.default is parameter.declared.empty else parameter.declared.default
        at_run_time = (*uses_of_parameter(plan.launch, name), *plan.for_builder.get(name, ()))
        return ConstantParameter(plan.op, name, default, at_run_time, functools.partial(self._uses_while_tracing, name))

    def _uses_while_tracing(self, name: str) -> TracedUses:
        # `tolist` and `numpy` read a real tensor even while a graph is traced.
        codes = (function.__code__ for function in self._autograd if isinstance(function, FunctionType))
        if self._has_dispatch_rules() or any(uses_in(code).names & {"tolist", "numpy"} for code in codes):
            return TracedUses(WHOLE, as_a_whole=False)
        return TracedUses(self._fake_uses.get(name, ()), as_a_whole=bool(self._autograd))

    def _state_of_call(self, state: CodeState, strings: Sequence[str]) -> CodeState | None:
        defaults = (self._arguments.arguments[at].default for at, _ in self._constants)
        uses = tuple(use for _, name in self._constants for use in self._uses_while_tracing(name).all)
        for token in (*strings, *defaults):
            if record := constants.RECORDS.get(str(token).partition(constants.CALL_NUMBER)[0]):
                if record.is_local:
                    return None
                state.add(record.value(), uses)
        return state

    @never_a_frame
    def warm_up(self, /, *args: Any, **kwargs: Any) -> None:
        """Build and load the kernel for arguments like these, and run its hooks, without launching it."""
        made_here = torch.empty(0, device="cpu")  # fake under a fake mode, as the outputs would be
        for value in tensors.leaves((made_here, *args, *kwargs.values())):
            if isinstance(value, torch.Tensor) and value.untyped_storage().device.type == "meta":
                raise TypeError(f"{self._qualname}: warm_up needs real tensors, and got a meta or fake one")
        given = args, dict(kwargs)  # a token does not keep an object alive
        args = _with_tokens(self._constant_parameters, args, kwargs)
        _converted(self._constants, lambda token: constants.keep(constants.RECORDS[token]), args, dict(kwargs))
        for at, argument in enumerate(self._arguments.arguments):
            args = _converted([(at, argument.name)], functools.partial(as_dispatched, argument.type), args, kwargs)
        with torch.no_grad():
            self._prepare(*args, **kwargs)
        del given

    def register_post_load(self, hook: Hook, /) -> Hook:
        """Add a hook, as `post_load` does. Kernels that are already loaded get it before their next launch."""
        self._builds.add_hook(hook)
        return hook

    def register_fake(self, fn: Any, /) -> Any:
        """Register a fake, as for `custom_op`. It sees its arguments in the layouts that the kernel does."""
        is_shorthand, named, layouts = like.is_shorthand(fn), self._namer(), self._plan.layouts
        fake = like.expand(fn, self._qualname, self._names()) if is_shorthand else fn
        places, count = self._constants, sum(not argument.keyword_only for argument in self._arguments.arguments)
        names = self._names()

        def on_values(*args: Any, **kwargs: Any) -> Any:
            given = named(args, kwargs)
            given.update((name, constants.value_of(given[name])) for _, name in places)
            given.update((name, tensors.in_layout(given[name], layout)) for name, layout in layouts.items())
            return fake(**given) if is_shorthand else fake(*[given.pop(name) for name in names[:count]], **given)

        super().register_fake(on_values)
        if is_shorthand:
            self._fake_uses = dict.fromkeys(like.names_in(fn, self._qualname, names), WHOLE)
        else:
            self._fake_uses = {name: uses_of_parameter(fn, at if at < count else name) for at, name in places}
        return fn

    def register_autograd(self, backward: Function, /, *, setup_context: Function | None = None) -> None:
        places = self._constants

        def on_values(ctx: Any, inputs: tuple[Any, ...], **others: Any) -> None:
            assert setup_context
            inputs = _converted(places, constants.value_of, inputs, others.get("keyword_only_inputs", {}))
            try:
                setup_context(ctx=ctx, inputs=inputs, **others)
            except AssertionError as error:  # which is how a fake mode refuses a real tensor
                given = {**dict(zip(self._names(), inputs, strict=False)), **others.get("keyword_only_inputs", {})}
                for _, name in places if is_being_traced() else ():
                    if State().add(given.get(name), WHOLE).tensors:
                        raise holds_a_tensor(constants.subject_of(self._qualname, name)) from error
                raise

        super().register_autograd(backward, setup_context=setup_context and on_values)
        self._autograd = (setup_context, backward) if setup_context else ()

    def register_vmap(self, func: Function | None = None) -> Any:
        if func is None:
            return self.register_vmap
        super().register_vmap(_on_values(self._constants, func, before=2))
        return func

    def register_kernel(self, device_types: DeviceTypes, fn: Function | None = None, /) -> Any:
        """Use a plain function of the op's arguments, in the launch's layouts, in its place on these devices."""
        if fn is None:
            return functools.partial(self.register_kernel, device_types)
        super().register_kernel(device_types, device_kernels.adapted(fn, self._plan))
        for at, parameter in self._constant_parameters:
            parameter.at_run_time += uses_of_parameter(
                fn, parameter.name if self._plan.arguments[at].is_keyword_only else at
            )
        return fn

    def __reduce__(self) -> tuple[Any, ...]:
        for hook in self._builds.hooks:
            pickling.require_findable(hook, self._qualname)
        return pickling.find_op, (self._qualname, self._homes, tuple(self._builds.hooks))


class _TranslatingOp(JitOp):
    """Translates calls for an op whose Python signature says more than its schema can. Dynamo traces `__call__`."""

    @never_a_frame
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        # `args` and `kwargs` stay as they are, since a token does not keep an object alive.
        positional, keywords = args, dict(kwargs)
        if self._constants and len(args) <= len(self._arguments.arguments):  # or torch will show what it takes
            positional = _with_tokens(self._constant_parameters, args, keywords)
        result = (self._traced if torch.compiler.is_dynamo_compiling() else self._call)(*positional, **keywords)
        if len(self._returned) == self._output_count:
            return result
        outputs: Any = (result,) if self._output_count == 1 else result
        values = []
        for place, name in self._returned:
            at = operator.index(place)
            values.append(outputs[at] if not name else args[at] if at < len(args) else kwargs.get(name))
        return values[0] if len(values) == 1 else tuple(values)


def _with_tokens(
    parameters: Iterable[tuple[int, ConstantParameter]], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Any, ...]:
    """Return the positional arguments with a token for each constant. The keywords are changed in place."""
    values = list(args)
    for place, parameter in parameters:
        at = operator.index(place)  # under `dynamic=True`, Dynamo takes it for a symbol until it is told otherwise
        if at < len(values):
            values[at] = parameter.token_for(values[at])
        elif parameter.name in kwargs:
            kwargs[parameter.name] = parameter.token_for(kwargs[parameter.name])
        elif parameter.has_default:  # it may have been edited since the schema was made
            kwargs[parameter.name] = parameter.token_for(parameter.default)
    return tuple(values)


def _converted(
    places: Iterable[tuple[int, str]], convert: Function, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Any, ...]:
    """Return the positional arguments with the constants converted. The keywords are converted in place."""
    values = list(args)
    for at, name in places:
        if at < len(values):
            values[at] = convert(values[at])
        elif name in kwargs:
            kwargs[name] = convert(kwargs[name])
    return tuple(values)


def _on_values(places: Iterable[tuple[int, str]], function: Function, before: int = 0) -> Function:
    def call(*args: Any, **kwargs: Any) -> Any:
        values = _converted(places, constants.value_of, args[before:], kwargs)
        return function(*args[:before], *values, **kwargs)

    return call


def _by_name(allocate: like.Allocator, names: tuple[str, ...]) -> like.Allocator:
    return lambda **arguments: allocate(*(arguments[name] for name in names))


def jit_op(
    name: str,
    fn: Function | None = None,
    /,
    *,
    build: Function | None = None,
    kernel: Any = _NO_KERNEL,
    outputs: Mapping[str, like.Like | like.Allocator] | None = None,
    returns: Names = (),
    mutates_args: Names = (),
    fake: Any = None,
    contiguous: Layouts = False,
    specialize: Literal["dtype", "rank", "shape", "layout"] | None = None,
    links: Path | Iterable[Path] = (),
    post_load: Hook | Iterable[Hook] = (),
    modules: Callable[[Any], Iterable[object]] | None = None,
    device_types: DeviceTypes = None,
    **options: Any,
) -> Any:
    """Make a custom op of a function that launches a kernel from another compiler.

    Args:
        name: `"namespace::name"`.
        fn: The launch. With `build` or `kernel`, its first parameter receives the kernel. The others are annotated as
            for `custom_op`, or as `Constant[...]` or `Stream`.
        build: Returns the kernel. It takes, by name, any parameters of `fn`, and `device`, `dtype` and `links`. It runs
            once for each device, each set of dtypes, and each value of the scalars and constants that it takes.
        kernel: One that is already built.
        outputs: The out-parameters, each with a `like(...)` or a function that allocates it. Callers do not pass them;
            the op returns them.
        returns: The inputs that the kernel writes in place and the op returns, in order with any `outputs`.
        mutates_args: Any other inputs that it writes.
        fake: If `fn` allocates its own results: what `register_fake` takes.
        contiguous: The tensors that the kernel needs contiguous: `True` for all, their names, or a memory format for
            each name. Others are copied, and copied back if they are written.
        specialize: Build again for each dtype, rank, shape, or shape and strides of the tensors. By default that is
            the dtype, and also the shape, strides and alignment of the tensors that `build` takes.
        links: Files that the kernel is linked against. It is built again when their content changes.
        post_load: Hooks that get each loaded module, and `device` if they take it, before its first launch.
        modules: From a kernel to its loaded modules. By default the hooks get the kernel itself.
        device_types: As for `custom_op`, like any further `options`.
    """
    caller = sys._getframe(1).f_globals.get("__name__")
    if build is not None and kernel is not _NO_KERNEL:
        raise ValueError(f"{name}: give either `build` or `kernel`")
    if kernel is None:
        raise ValueError(f"{name}: `kernel` is None, which is what a compiler in compile-only mode returns")
    if outputs and fake is not None:
        raise ValueError(f"{name}: `outputs` already describes the results, so there is no use for `fake`")
    if build is None and (links or specialize):
        raise ValueError(f"{name}: `links` and `specialize` say when to build again, so they need `build`")
    paths = [links] if isinstance(links, str | os.PathLike) else links

    def define(launch: Function) -> JitOp:
        plan = make_plan(
            name,
            launch,
            takes_kernel=build is not None or kernel is not _NO_KERNEL,
            build=build,
            mutates_args=mutates_args,
            outputs=outputs or {},
            returns=returns,
            contiguous=contiguous,
            specialize=specialize,
            links=tuple(Link(path, name) for path in paths),
        )
        checked = builder_tensors.checked(build, name, plan.inspected) if build and plan.inspected else build
        builds = Builds(name, checked or (lambda: kernel if plan.takes_kernel else launch), build is not None, modules)
        for hook in [post_load] if callable(post_load) else post_load:
            builds.add_hook(hook)
        body = Body(plan, builds)
        kind = _TranslatingOp if plan.constants or len(plan.returned) > len(plan.outputs) else JitOp
        op = kind.create(name, body.launcher(), device_types, mutates_args=plan.mutated, **options)
        op._homes, op.__doc__ = homes_of(launch, caller), launch.__doc__
        op._set_source(sys._getframe(1 if fn is None else 2))
        op._adopt(plan, builds, body.preparer())
        if fake is not None:
            op.register_fake(fake)
        return op

    return define if fn is None else define(fn)
