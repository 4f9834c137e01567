"""Parses the input specs of `-i`: `f32[4,8]`, `bf16[2,128]@cuda:grad`, `i64[16]:0..100`, `eps=1e-5`."""

import ast
import math
import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass

from .errors import UsageError, advice, nearest

LONGEST_SPEC = 10_000
MOST_ELEMENTS = 2**36
MOST_DIMENSIONS = 64

_SHORT_DTYPES = {
    "f16": "float16", "bf16": "bfloat16", "f32": "float32", "f64": "float64",
    "i8": "int8", "i16": "int16", "i32": "int32", "i64": "int64", "u8": "uint8", "bool": "bool",
    "c64": "complex64", "c128": "complex128", "f8e4m3": "float8_e4m3fn", "f8e5m2": "float8_e5m2",
}  # fmt: skip
_OTHER_NAMES = {
    "half": "float16", "float": "float32", "double": "float64", "short": "int16", "int": "int32",
    "long": "int64", "fp16": "float16", "fp32": "float32", "fp64": "float64",
}  # fmt: skip
DTYPES = _SHORT_DTYPES | {name: name for name in _SHORT_DTYPES.values()} | _OTHER_NAMES
_DEVICE_TYPES = ("cpu", "cuda")

_KEYWORD = re.compile(r"([^\W\d]\w*)\s*=(?!=)\s*(.*)", re.DOTALL)
_TENSOR = re.compile(r"(?:torch\.)?([A-Za-z]\w*)\s*\[([^\[\]]*)\](.*)", re.DOTALL)
_DEVICE = re.compile(r"@([^:@]*(?::[0-9]+(?=:|@|$))?)")
_RANGE = re.compile(r"(-?[0-9]{1,18})\.\.(-?[0-9]{1,18})")


@dataclass(frozen=True)
class TensorSpec:
    dtype: str
    shape: tuple[int, ...]
    device: str | None = None
    requires_grad: bool = False
    values: tuple[int, int] | None = None
    """Holds the lowest value and upper bound, exclusive."""

    def __str__(self) -> str:
        short = next((name for name, full in _SHORT_DTYPES.items() if full == self.dtype), self.dtype)
        return "".join((
            f"{short}[{','.join(map(str, self.shape))}]",
            f"@{self.device}" if self.device else "",
            f":{self.values[0]}..{self.values[1]}" if self.values else "",
            ":grad" if self.requires_grad else "",
        ))  # fmt: skip


@dataclass(frozen=True)
class DtypeSpec:
    dtype: str


@dataclass(frozen=True)
class Spec:
    keyword: str | None
    value: object
    """This is a `TensorSpec`, a `DtypeSpec` or a Python literal's value."""


def parse_specs(texts: Sequence[str]) -> list[Spec]:
    specs = [parse_spec(text) for text in texts]
    keywords = [spec.keyword for spec in specs if spec.keyword]
    if repeated := next((name for name in keywords if keywords.count(name) > 1), None):
        raise UsageError(f"input `{repeated}` is given twice.")
    return specs


def parse_spec(text: str) -> Spec:
    if len(text) > LONGEST_SPEC:
        raise UsageError(f"an input spec may have {LONGEST_SPEC:,} characters; use --inputs for larger data.")
    named = _KEYWORD.fullmatch(text.strip())
    keyword, body = named.groups() if named else (None, text.strip())
    try:
        return Spec(keyword, _parse_value(body))
    except UsageError as error:
        raise UsageError(f"cannot read input `{text}`: {error}") from None


def parse_device(text: str) -> str:
    kind, colon, index = text.strip().lower().partition(":")
    if kind not in _DEVICE_TYPES:
        raise UsageError(f"unknown device `{kind}`. {advice(kind, _DEVICE_TYPES)}")
    if colon and not re.fullmatch("[0-9]{1,2}", index):
        raise UsageError(f"`{index}` is not a device number; write it as in `cuda:0`.")
    return f"{kind}:{int(index)}" if colon else kind


def _parse_value(text: str) -> object:
    if tensor := _TENSOR.fullmatch(text):
        return _parse_tensor(*tensor.groups())
    if re.fullmatch(r"torch\.\w+", text):
        return DtypeSpec(_parse_dtype(text.removeprefix("torch.")))
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the parser's remarks about escapes are no use here
            return ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        raise UsageError(f"it is neither a tensor nor a Python literal. {_respelling(text)}") from None


def _respelling(text: str) -> str:
    shaped = re.fullmatch(r"([A-Za-z]\w*)\W+([0-9][0-9x, ]*)\W*", text)
    if shaped and (dtype := nearest(shaped[1], DTYPES)):
        return f"Did you mean `{dtype}[{','.join(re.findall('[0-9]+', shaped[2]))}]`?"
    if constant := nearest(text, ("True", "False", "None")):
        return f"Did you mean `{constant}`?"
    if text.isidentifier() and text.lower() not in DTYPES:
        return f"A string needs quotes that outlast the shell: \"'{text}'\"."
    return "A tensor is written like `f32[4,8]`, a dtype like `torch.float16`."


def _parse_dtype(name: str) -> str:
    if name.lower() not in DTYPES:
        raise UsageError(f"unknown dtype `{name}`. {advice(name, DTYPES)}")
    return DTYPES[name.lower()]


def _parse_shape(text: str) -> tuple[int, ...]:
    sizes = [size.strip() for size in text.strip().removesuffix(",").split(",")] if text.strip() else []
    for size in sizes:
        if not re.fullmatch("[0-9]{1,18}", size):
            raise UsageError(f"`{size}` is not a size; write whole numbers between commas, as in `[4,8]`.")
    shape = tuple(map(int, sizes))
    if len(shape) > MOST_DIMENSIONS or math.prod(size or 1 for size in shape) > MOST_ELEMENTS:
        raise UsageError(f"a tensor may have {MOST_DIMENSIONS} dimensions and {MOST_ELEMENTS:,} elements.")
    return shape


def _parse_tensor(dtype_name: str, shape: str, suffix: str) -> TensorSpec:
    dtype = _parse_dtype(dtype_name)
    suffix = "".join(suffix.split()).lower()
    device = _DEVICE.search(suffix)
    stray, *options = _DEVICE.sub("", suffix, count=1).split(":")
    if stray:
        raise UsageError(f"`{stray}` cannot follow the shape; `@DEVICE`, `:LOW..HIGH` and `:grad` can.")
    requires_grad, values = False, None
    for option in options:
        if option in ("grad", "requires_grad"):
            requires_grad = True
        elif bounds := _RANGE.fullmatch(option):
            values = int(bounds[1]), int(bounds[2])
            if values[0] >= values[1]:
                raise UsageError(f"the range `{option}` is empty; its upper end is excluded.")
        else:
            raise UsageError(f"unknown option `{option}`. {advice(option, ('grad', 'LOW..HIGH'))}")
    if requires_grad and "float" not in dtype and "complex" not in dtype:
        raise UsageError(f"a tensor of {dtype} cannot require gradients.")
    return TensorSpec(dtype, _parse_shape(shape), device and parse_device(device[1]), requires_grad, values)
