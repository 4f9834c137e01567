"""Follows the offsets of a Triton kernel's loads and stores through its source, for the arguments of one launch.

Each integer is known by its largest value and its width, which is enough to see a load past the end and a product that
wraps. What the kernel loads, and what other functions return, is unknown.
"""

import ast
import operator
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch

from ..._torch.triton_launches import Launch
from ...model.audit import OffsetWraps
from ...model.code import Frame, Owner
from ...values.spelling import spell_tensor
from ...values.tensors import extent_of
from ..target.describe import Describer, Place
from ..target.exercise import exercise
from ..target.source import body_of

_WRAPS_AT = 2**31
_HINTS = ("multiple_of", "max_contiguous", "max_constancy", "expand_dims", "broadcast_to")
_ON_CONSTANTS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.FloorDiv: operator.floordiv}


@dataclass(frozen=True, order=True)
class Product:
    """Describes a 32-bit multiplication of which a program's id is a factor."""

    most: int
    line: int
    has_size: bool


@dataclass(frozen=True)
class Number:
    """Describes an integer, or a pointer by its offset."""

    most: int
    bits: int = 0
    """It is 0 for a constant, which takes the width of whatever it meets."""
    has_id: bool = False
    has_size: bool = False
    product: Product | None = None
    has_idle_wide_id: bool = False
    """A 64-bit term goes by a program's id, and is 0 in this launch."""
    tensor: str | None = None
    is_whole: bool = True
    """No unknown term has been added to it."""


@dataclass(frozen=True)
class Access:
    line: int
    is_store: bool
    is_masked: bool
    pointer: Number


def wrapping_offset(launch: Launch, describer: Describer) -> OffsetWraps | None:
    largest = max((extent_of(arg) for arg in launch.arguments.values() if isinstance(arg, torch.Tensor)), default=0)
    for access in _Reader(launch).accesses:
        pointer, product, tensor = access.pointer, access.pointer.product, launch.arguments[str(access.pointer.tensor)]
        extent = extent_of(tensor)
        # An inner dimension's offset stays small, and so does one into a tensor that is much smaller than the others.
        if product and 2 * product.most >= extent > largest // 4 and tensor.dim() and not pointer.has_idle_wide_id:
            rows = -(-_WRAPS_AT * len(tensor) // tensor.numel()) + 1
            example, smallest = (
                spell_tensor(tensor.dtype, (count, *tensor.shape[1:])) for count in (len(tensor), rows)
            )
            stack = describer.stack_beneath(exercise.__code__)
            callers = (frame.owner for frame in reversed(stack) if frame.owner.can_be_blamed and not _is_tritons(frame))
            line = _frame(launch, product.line, describer, next(callers, None))
            return OffsetWraps(line, stack, str(pointer.tensor), example, smallest, is_flat=not product.has_size)
    return None


def stray_access(launches: list[Launch], describer: Describer, *, is_store: bool) -> Frame | None:
    """Return the first load or store without a mask that reaches past its tensor, or else a lone kernel's `def`."""
    for launch in launches:
        for access in _Reader(launch).accesses:
            reaches_past = access.pointer.most >= extent_of(launch.arguments[str(access.pointer.tensor)])
            if access.is_store == is_store and not access.is_masked and access.pointer.is_whole and reaches_past:
                return _frame(launch, access.line, describer)
    kernels = {launch.function for launch in launches}
    return describer.definition(kernels.pop()) if len(kernels) == 1 else None


def _frame(launch: Launch, line: int, describer: Describer, caller: Owner | None = None) -> Frame:
    return describer.frame(Place(launch.function.__code__, launch.function.__module__, line), caller)


def _is_tritons(frame: Frame) -> bool:
    return frame.package == "triton"


class _Reader:
    def __init__(self, launch: Launch) -> None:
        self._grid, self.accesses = (*launch.grid, 1, 1), list[Access]()
        constants = {
            name: value for name, value in launch.function.__globals__.items() if _unwrapped(value) is not None
        }
        self._names: dict[str, Number | None] = {name: Number(_unwrapped(value)) for name, value in constants.items()}
        for name, value in launch.arguments.items():
            self._names[name] = _argument(name, value, str(launch.function.__annotations__.get(name, "")))
        if body := body_of(launch.function.__code__):
            self._run(body.definition.body)

    def _run(self, block: list[ast.stmt]) -> None:
        for statement in block:
            match statement:
                case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)) if len(targets) == len(values):
                    for target, value in zip(targets, list(map(self._value, values)), strict=True):
                        self._assign(target, value)
                case ast.Assign([target], node) | ast.AnnAssign(target, _, ast.expr() as node):
                    self._assign(target, self._value(node))
                case ast.AugAssign(target, operation, node):
                    self._assign(target, _combined(operation, self._value(target), self._value(node), statement.lineno))
                case ast.For(target, loop, body):
                    self._assign(target, self._last_of(loop))
                    self._run(body)
                case ast.If(test, body, otherwise):
                    known = self._value(test)
                    is_constant = known is not None and not known.bits
                    self._run((body if known and known.most else otherwise) if is_constant else [*otherwise, *body])
                case ast.While(_, body):
                    self._run(body)
                case ast.Expr(node):
                    self._value(node)

    def _assign(self, target: ast.expr, value: Number | None) -> None:
        for node in ast.walk(target):
            if isinstance(node, ast.Name):
                self._names[node.id] = value if node is target else None

    def _last_of(self, loop: ast.expr) -> Number | None:
        bounds = list(map(self._value, loop.args)) if isinstance(loop, ast.Call) else []
        stop, step = (bounds[min(len(bounds), 2) - 1] if bounds else None), (*bounds[2:], Number(1))[0]
        if not (stop and step and step.most > 0):
            return None
        return replace(stop, most=max(stop.most - 1, 0) // step.most * step.most, bits=max(stop.bits, 32))

    def _value(self, node: ast.AST) -> Number | None:
        match node:
            case ast.Constant(int() as number):
                return Number(number)
            case ast.Name(name):
                return self._names.get(name)
            case ast.Subscript(inner):
                return self._value(inner)
            case ast.BinOp(left, operation, right):
                return _combined(operation, self._value(left), self._value(right), node.lineno)
            case ast.Call():
                return self._call(node)
        for child in ast.iter_child_nodes(node):
            self._value(child)
        return None

    def _call(self, node: ast.Call) -> Number | None:
        name = getattr(node.func, "attr", None) or getattr(node.func, "id", "")
        receiver = self._value(node.func.value) if isinstance(node.func, ast.Attribute) else None
        values = [*filter(None, [receiver]), *map(self._value, (*node.args, *(word.value for word in node.keywords)))]
        first, second, *_ = (*values, None, None)
        if first is None:
            return None
        if first.tensor and (name in ("load", "store", "make_block_ptr") or name.startswith("atomic_")):
            is_store = name not in ("load", "make_block_ptr")
            is_masked = len(node.args) > 1 + is_store or any(word.arg == "mask" for word in node.keywords)
            self.accesses.append(Access(node.lineno, is_store, is_masked or name == "make_block_ptr", first))
        elif name in ("program_id", "num_programs") and first.most < 3:
            is_id = name == "program_id"
            return Number(self._grid[first.most] - is_id, 32, has_id=is_id, has_size=not is_id)
        elif name in ("to", "cast") and "int" in (dtype := ast.unparse([node.func, *node.args][-1])):
            return replace(first, bits=64 if "64" in dtype else 32)
        elif name in _HINTS:
            return first
        elif name == "arange" and second:
            return Number(second.most - 1, 32)
        elif name == "cdiv" and second and second.most:
            return replace(first, most=-(-first.most // second.most), product=None)
        return None


def _unwrapped(value: Any) -> Any:
    number = getattr(value, "value", None) if type(value).__name__ == "constexpr" else value
    return number if type(number) in (int, bool) else None


def _argument(name: str, value: object, annotation: str) -> Number | None:
    if isinstance(value, torch.Tensor):
        return Number(0, 64, tensor=name)
    if (number := _unwrapped(value)) is None:
        return None
    if "constexpr" in annotation:
        return Number(int(number))
    return Number(int(number), 64 if "64" in annotation or number >= _WRAPS_AT else 32, has_size=True)


def _combined(operation: ast.operator, left: Number | None, right: Number | None, line: int) -> Number | None:
    if left is None or right is None:
        pointers = _pointers(left, right) if isinstance(operation, ast.Add) else iter(())
        return next((replace(pointer, is_whole=False) for pointer in pointers), None)
    if isinstance(operation, ast.FloorDiv | ast.Mod) and right.most <= 0:
        return None
    both = Number(
        0,
        max(left.bits, right.bits),
        left.has_id or right.has_id,
        left.has_size or right.has_size,
        max(filter(None, (left.product, right.product)), default=None),
        left.has_idle_wide_id or right.has_idle_wide_id,
        left.tensor or right.tensor,
        left.is_whole and right.is_whole,
    )
    if not both.bits and type(operation) in _ON_CONSTANTS:
        return Number(_ON_CONSTANTS[type(operation)](left.most, right.most))
    match operation:
        case ast.Add():
            return replace(both, most=left.most + right.most)
        case ast.Sub():
            return replace(both, most=left.most, is_whole=False)
        case ast.Mult() if both.has_id and both.bits == 32:
            most = left.most * right.most
            return replace(both, most=most, product=Product(most, line, both.has_size))
        case ast.Mult():
            is_idle = both.has_idle_wide_id or (both.has_id and not left.most * right.most)
            return replace(both, most=left.most * right.most, has_idle_wide_id=is_idle)
        case ast.FloorDiv():
            return replace(both, most=left.most // right.most, product=None)
        case ast.Mod():
            return replace(both, most=min(left.most, right.most - 1), product=None)
    return None


def _pointers(*numbers: Number | None) -> Iterator[Number]:
    return (number for number in numbers if number and number.tensor)
