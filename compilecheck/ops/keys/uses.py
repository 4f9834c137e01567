"""Reads from bytecode which attributes of its variables a function uses.

`self.config.tile` uses only that attribute of `self`. Any other use of a variable, such as passing it on, counts as a
use of its whole value, so the answer may be too wide and is never too narrow.
"""

import collections
import dis
import functools
import inspect
from collections.abc import Iterator, Mapping, Sequence
from types import CodeType, FunctionType
from typing import NamedTuple


class Use(NamedTuple):
    path: tuple[str, ...]
    """These attributes are looked up, one after the other."""
    is_write: bool = False
    """The last attribute is assigned or deleted. With an empty path, the variable itself is."""


Uses = tuple[Use, ...]
WHOLE: Uses = (Use(()),)


class Import(NamedTuple):
    module: str
    level: int
    names: tuple[str, ...]


class CodeUses(NamedTuple):
    local: Mapping[str, Uses]
    """Holds the uses of parameters, local variables and the variables of a closure."""
    outer: Mapping[str, Uses]
    """Holds the uses of globals and builtins."""
    imports: tuple[Import, ...]
    names: frozenset[str]
    """Holds every global and attribute that the code names."""


# These builtins reach a function's variables without loading them.
_READS_THE_FRAME = frozenset({"super", "locals", "vars", "eval", "exec"})
_COPIES = {("DUP_TOP", None), ("COPY", 1)}


@functools.lru_cache(4096)
def uses_in(code: CodeType) -> CodeUses:
    """Return the uses in the code and in the functions that it defines."""
    local: dict[str, set[Use]] = collections.defaultdict(set)
    outer: dict[str, set[Use]] = collections.defaultdict(set)
    imports, names = [], set(code.co_names)
    instructions = [found for found in dis.get_instructions(code) if found.opname != "EXTENDED_ARG"]
    for at, instruction in enumerate(instructions):
        opname, name = instruction.opname, instruction.argval
        if opname in ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"):
            outer[name].update(_uses_from(instructions, at + 1))
        elif opname in ("STORE_GLOBAL", "DELETE_GLOBAL"):
            outer[name].add(Use((), is_write=True))
        elif opname in ("STORE_DEREF", "DELETE_DEREF"):
            local[name].add(Use((), is_write=True))
        elif "LOAD_FAST" in opname or (opname.startswith("LOAD") and opname.endswith("DEREF")):
            *earlier, last = name if isinstance(name, tuple) else (name,)  # Python 3.13 joins two instructions
            local[last].update(_uses_from(instructions, at + 1))
            for variable in earlier:
                local[variable].update(WHOLE)
        elif opname == "IMPORT_NAME":
            imports.append(Import(name, instructions[at - 2].argval, instructions[at - 1].argval or ()))
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            inner = uses_in(constant)
            for variable in constant.co_freevars:
                local[variable].update(inner.local.get(variable, ()))
            for variable, uses in inner.outer.items():
                outer[variable].update(uses)
            imports += inner.imports
            names |= inner.names
    if _READS_THE_FRAME & outer.keys():
        for variable in (*code.co_varnames, *code.co_freevars):
            local[variable].update(WHOLE)
    return CodeUses(_in_order(local), _in_order(outer), tuple(imports), frozenset(names))


def uses_of_parameter(function: object, parameter: str | int) -> Uses:
    """Return how a function uses the argument with this name or position."""
    if not isinstance(function, FunctionType):
        return WHOLE
    code = function.__code__
    if isinstance(parameter, int):
        if parameter >= code.co_argcount:
            return WHOLE
        parameter = code.co_varnames[parameter]
    elif parameter not in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]:
        return WHOLE if code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS) else ()
    # To assign to a parameter changes nothing outside the function.
    return tuple(use for use in uses_in(code).local.get(parameter, ()) if use.path or not use.is_write)


def _uses_from(instructions: Sequence[dis.Instruction], start: int) -> Iterator[Use]:
    path: tuple[str, ...] = ()
    for at in range(start, len(instructions)):
        instruction = instructions[at]
        if instruction.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            path += (instruction.argval,)
        elif instruction.opname in ("STORE_ATTR", "DELETE_ATTR"):
            yield Use((*path, instruction.argval), is_write=True)
            return
        elif (instruction.opname, instruction.arg) in _COPIES and _is_augmented_assignment(instructions, at):
            path += (instructions[at + 1].argval,)
            yield Use(path, is_write=True)
            break
        else:
            path += ("__class__",) * _compares_with_none(instructions, at)
            break
    yield Use(path)


def _compares_with_none(instructions: Sequence[dis.Instruction], at: int) -> bool:
    first = instructions[at]
    if first.opname == "LOAD_CONST" and first.argval is None:
        return instructions[at + 1].opname == "IS_OP"
    return first.opname.startswith("POP_JUMP") and first.opname.endswith("_NONE")


def _is_augmented_assignment(instructions: Sequence[dis.Instruction], at: int) -> bool:
    """Return whether the copy at this position is the one in `owner.name += value`."""
    return instructions[at + 1].opname == "LOAD_ATTR"


def _in_order(uses: Mapping[str, set[Use]]) -> dict[str, Uses]:
    return {variable: tuple(sorted(found)) for variable, found in uses.items()}
