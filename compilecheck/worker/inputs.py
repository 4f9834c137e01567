"""Chooses the target's example calls, from the first source of inputs that applies."""

import functools
import inspect
import pickle
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from ..model.errors import UsageError, nearest
from ..model.events import InputsChosen
from ..model.request import Job
from ..model.specs import DtypeSpec, Spec, TensorSpec, parse_specs
from ..model.targets import existing_file, names_saved_inputs, parse_reference
from ..probes.survey.loading import RecordedCalls
from ..probes.target.calls import Call, signature_of, spelled
from ..values.copying import map_tensors
from ..values.walk import leaves
from .loading import Loaded, load_module, look_up, users_code

MOST_CALLS = 1000
_SIZE = 8
"""Guessed tensors are square, so that any two can be added or multiplied."""
_SCALARS: dict[str, object] = {
    "int": _SIZE,
    "float": 1.0,
    "bool": False,
    "str": "",
    "dtype": DtypeSpec("float32"),
}
_SCALAR_NAMES: dict[str, object] = {
    "dim": -1, "axis": -1, "eps": 1e-5, "epsilon": 1e-5, "alpha": 1.0, "scale": 1.0, "n": _SIZE,
}  # fmt: skip
_INDEX_NAME = re.compile(r"(.*_)?(ids|idx|index|indices|labels|tokens|positions)")


def choose_inputs(job: Job, loaded: Loaded) -> tuple[list[Call], InputsChosen]:
    if job.device:
        _require_device(job.device)
    source, calls = _given_calls(job, loaded)
    guessed = not calls
    if guessed:
        source, calls = "a guess", [_from_specs(guess(loaded.target), job.device)]
    if job.device and not job.recording:
        move = functools.partial(_moved, device=job.device)
        calls = [Call(*map_tensors(move, (call.args, dict(call.kwargs)))) for call in calls]
    _move_module(loaded, job.device or _device_for_new_module(loaded, calls[0]))
    for call in calls:
        _require_fit(loaded, call, source)
    return calls, InputsChosen(source, spelled(calls[0]), len(calls), guessed)


def _given_calls(job: Job, loaded: Loaded) -> tuple[str, list[Call]]:
    if recording := job.recording:
        return "--from", list(map(RecordedCalls(recording.package, job.device).call, recording.files))
    if job.specs:
        return "-i", [_from_specs(parse_specs(job.specs), job.device)]
    if job.inputs and names_saved_inputs(job.inputs):
        return job.inputs, _as_calls(_load_saved(job.inputs, job.start), job.inputs)
    if job.inputs:
        reference = parse_reference(job.inputs, job.start)
        _, factory = look_up(load_module(reference, job.start), reference)
        return job.inputs, _as_calls(_produce(factory), job.inputs)
    if hasattr(loaded.module, "example_calls"):
        return "example_calls()", _several_calls(_produce(loaded.module.example_calls), "example_calls()")
    for name in ("example_inputs", "get_inputs"):
        if hasattr(loaded.module, name):
            return f"{name}()", [_one_call(_produce(getattr(loaded.module, name)), f"{name}()")]
    return "", []


def _produce(factory: Any) -> Any:
    with users_code():
        made = factory() if callable(factory) else factory
        if inspect.isgenerator(made):
            return [item for item, _ in zip(made, range(MOST_CALLS + 1), strict=False)]
        return made


def _as_calls(made: Any, source: str) -> list[Call]:
    """Return several calls for a list of tuples, and one call for anything else."""
    if isinstance(made, list) and made and all(isinstance(item, tuple) for item in made):
        return _several_calls(made, source)
    return [_one_call(made, source)]


def _several_calls(made: Any, source: str) -> list[Call]:
    if not isinstance(made, list | tuple) or not made:
        raise UsageError(f"{source} must give a list with a tuple of arguments for each call.")
    if len(made) > MOST_CALLS:
        raise UsageError(f"{source} gives more than {MOST_CALLS:,} calls, which is the most that are run.")
    return [_one_call(item, source) for item in made]


def _one_call(made: Any, source: str) -> Call:
    if made is None:
        raise UsageError(f"{source} gave None. It must return a tuple of arguments; is `return` missing?")
    if isinstance(made, Mapping) and all(isinstance(key, str) for key in made):
        return Call((), dict(made))
    return Call(tuple(made) if isinstance(made, list | tuple) else (made,))


def _load_saved(name: str, start: str) -> Any:
    path = existing_file(name, start, suffix=".pt")
    try:
        return torch.load(path, weights_only=True, map_location=None if torch.cuda.is_available() else "cpu")
    except pickle.UnpicklingError:
        raise UsageError(
            f"`{name}` is not a file of tensors, numbers and containers written by torch.save. It is loaded "
            "with weights_only=True; for other objects, use --inputs module:factory."
        ) from None
    except Exception as error:  # a damaged file can make torch.load raise anything
        reason = str(error).splitlines()[0] if str(error) else "it is empty or cut short"
        raise UsageError(f"cannot load `{name}` with torch.load: {reason}") from None


def _from_specs(specs: Sequence[Spec], device: str | None) -> Call:
    values = [(spec.keyword, _built(spec.value, device)) for spec in specs]
    return Call(tuple(value for name, value in values if not name), {name: value for name, value in values if name})


def _built(spec: object, default_device: str | None) -> object:
    if isinstance(spec, DtypeSpec):
        return getattr(torch, spec.dtype)
    if not isinstance(spec, TensorSpec):
        return spec
    dtype, device = getattr(torch, spec.dtype), default_device or spec.device or "cpu"
    _require_device(device)
    try:
        if not (dtype.is_floating_point or dtype.is_complex):
            # Zeros and ones are valid as indices, lengths and masks alike.
            tensor = torch.randint(*spec.values or (0, 2), spec.shape, dtype=dtype, device="cpu")
        elif spec.values:
            tensor = torch.empty(spec.shape, device="cpu").uniform_(*spec.values)
        else:
            tensor = torch.randn(spec.shape, dtype=dtype if dtype.itemsize > 1 else None, device="cpu")
        return tensor.to(device, dtype).requires_grad_(spec.requires_grad)
    except RuntimeError as error:
        raise UsageError(f"cannot make `{spec}`: {str(error).splitlines()[0]}") from None


def _require_device(name: str) -> None:
    device = torch.device(name)
    if device.type == "cuda" and (device.index or 0) >= (count := torch.cuda.device_count()):
        raise UsageError(f"there is no device `{name}`: torch {torch.__version__} sees {count or 'no'} GPU(s) here.")


def _moved(tensor: torch.Tensor, device: str | None) -> torch.Tensor:
    moved = tensor.detach().to(device)
    return tensor if moved.device == tensor.device else moved.requires_grad_(tensor.requires_grad)


def _device_for_new_module(loaded: Loaded, call: Call) -> str | None:
    """Return the GPU of the inputs, if the target is a module that we built ourselves and so must move there."""
    tensors = [value for _, value in leaves((call.args, call.kwargs), "") if isinstance(value, torch.Tensor)]
    on_gpu = next((str(tensor.device) for tensor in tensors if tensor.is_cuda), None)
    return on_gpu if loaded.instance is not None else None


def _move_module(loaded: Loaded, device: str | None) -> None:
    module = getattr(loaded.target, "__self__", loaded.target)
    if device and isinstance(module, torch.nn.Module):
        with users_code():
            module.to(device)


def _require_fit(loaded: Loaded, call: Call, source: str) -> None:
    # Without following `__wrapped__`: a decorator may supply some of the arguments itself.
    signature = signature_of(loaded.target, follow_wrapped=False)
    if signature is None:
        return
    try:
        signature.bind(*call.args, **call.kwargs)
    except TypeError as error:
        unknown = [name for name in call.kwargs if name not in signature.parameters]
        match = unknown and nearest(unknown[0], signature.parameters)
        reason = f"it has no parameter `{unknown[0]}`. Did you mean `{match}`?" if match else f"{error}."
        raise UsageError(
            f"the inputs from {source} do not fit `{loaded.name}({', '.join(signature.parameters)})`: {reason}"
        ) from None


def guess(target: Callable[..., Any]) -> list[Spec]:
    signature = signature_of(target)
    if signature is None:
        raise UsageError(
            "the target has no signature to guess its inputs from. Give them with -i, as in -i 'f32[4,8]'."
        )
    parameters = signature.parameters.values()
    named = [arg for arg in parameters if arg.kind not in (arg.VAR_POSITIONAL, arg.VAR_KEYWORD)]
    required = [arg for arg in named if arg.default is arg.empty]
    specs = [Spec(arg.name if arg.kind is arg.KEYWORD_ONLY else None, _value_for(arg)) for arg in required]
    if not specs and any(arg.kind is arg.VAR_POSITIONAL for arg in parameters):
        specs = [Spec(None, TensorSpec("float32", (_SIZE, _SIZE)))]
    module = getattr(target, "__self__", target)
    if specs and isinstance(specs[0].value, TensorSpec) and isinstance(module, torch.nn.Module):
        specs[0] = Spec(specs[0].keyword, _for_first_layer(module) or specs[0].value)
    return specs


def _value_for(parameter: inspect.Parameter) -> object:
    # As text, since annotations may be strings that name things we cannot import.
    words = [] if parameter.annotation is parameter.empty else re.findall(r"\w+", str(parameter.annotation))
    if not any(word.endswith("Tensor") for word in words):
        if parameter.name in _SCALAR_NAMES:
            return _SCALAR_NAMES[parameter.name]
        if scalar := next((word for word in words if word in _SCALARS), None):
            return _SCALARS[scalar]
    if "LongTensor" in words or _INDEX_NAME.fullmatch(parameter.name):
        return TensorSpec("int64", (_SIZE,))
    is_mask = "BoolTensor" in words or parameter.name == "mask"
    return TensorSpec("bool" if is_mask else "float32", (_SIZE, _SIZE))


def _for_first_layer(module: torch.nn.Module) -> TensorSpec | None:
    nn = torch.nn
    for layer in module.modules():
        if isinstance(layer, nn.Embedding):
            return TensorSpec("int64", (2, _SIZE))
        if isinstance(layer, nn.Linear):
            shape: tuple[int, ...] = (_SIZE, layer.in_features)
        elif isinstance(layer, nn.Conv1d | nn.Conv2d | nn.Conv3d):
            shape = (2, layer.in_channels, *(32 for _ in layer.kernel_size))
        else:
            continue
        return TensorSpec(str(layer.weight.dtype).removeprefix("torch."), shape)
    return None
