"""Describes a part of a function that could become a function itself, with its inputs and outputs."""

import functools
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass

import libcst as cst

from ...model.fixing import Evaluated, Sort
from .facts import Facts
from .source import Source, each_in, last_name, only_statement, parameters_of, walk

_COMPUTES_NOTHING = re.compile(
    r"(new_)?empty(_like|_strided)?$|(contiguous|view|view_as|reshape|flatten|detach|from_numpy|from_dlpack|"
    r"as_tensor|frombuffer)$"
)
METADATA = (
    "shape", "size", "dim", "ndim", "numel", "nelement", "dtype", "device", "element_size", "is_cuda", "stride",
    "is_contiguous", "get_device",
)  # fmt: skip
_SCOPES = (cst.FunctionDef, cst.Lambda, cst.ClassDef)
_CONDITIONAL_STATEMENTS = (cst.If, cst.For, cst.While, cst.Try, cst.Assert)
CONDITIONAL = (cst.IfExp, cst.BooleanOperation, cst.BaseComp, *_CONDITIONAL_STATEMENTS, *_SCOPES)


def is_stream_or_address(code: str) -> bool:
    """Return whether the code names a stream or an address. Even a stream that is 0 must be looked up at the launch."""
    return "stream" in code.lower() or "data_ptr" in code


def returns_in(node: cst.CSTNode) -> Iterator[cst.Return]:
    """Yield the `return` statements under the node, except those of nested functions."""
    for child in node.children:
        if isinstance(child, cst.Return):
            yield child
        elif not isinstance(child, _SCOPES):
            yield from returns_in(child)


@dataclass(frozen=True)
class Region:
    source: Source
    facts: Facts
    break_nodes: Collection[cst.CSTNode]
    """Dynamo cannot trace these expressions."""
    settings: Collection[str]
    """Some function changes these globals and attributes. Compiled code makes such a change only as it ends."""
    statements: tuple[cst.BaseStatement, ...]
    expression: cst.BaseExpression | None = None
    """This is evaluated after the statements, and gives the region's result."""

    @property
    def parts(self) -> list[cst.CSTNode]:
        return [*self.statements, *filter(None, [self.expression])]

    @functools.cached_property
    def nodes(self) -> dict[cst.CSTNode, None]:
        return dict.fromkeys(node for part in self.parts for node in walk(part))

    @functools.cached_property
    def function(self) -> cst.FunctionDef | None:
        return self.source.function_of(self.parts[0])

    @functools.cached_property
    def returns(self) -> list[cst.Return]:
        return [node for statement in self.statements for node in returns_in(cst.IndentedBlock([statement]))]

    @property
    def result(self) -> Evaluated | None:
        """Return the value that the region hands to the code around it, if there is exactly one."""
        if self.expression:
            return self.facts.of(self.expression)
        return self.seen(self.outputs[0], self.reads_outside) if len(self.outputs) == 1 and not self.returns else None

    def variables(self, node: cst.CSTNode) -> list[cst.Name]:
        """Return the node's mentions of variables that live outside the region and are not globals."""
        names = (name for name in each_in(node, cst.Name) if self.source.is_read(name) or self.source.is_assigned(name))
        return [name for name in names if (home := self.source.home_of(name)) and home not in self.nodes]

    def reads(self, node: cst.CSTNode) -> list[cst.Name]:
        def is_updated(name: cst.Name) -> bool:
            return isinstance(self.source.parent(name), cst.AugAssign)

        return [name for name in self.variables(node) if self.source.is_read(name) or is_updated(name)]

    def assigns(self, node: cst.CSTNode) -> list[str]:
        names = [name.value for name in self.variables(node) if self.source.is_assigned(name)]
        imported = [last_name(alias.asname.name) if alias.asname else each_in(alias, cst.Name)[0].value
                    for alias in each_in(node, cst.ImportAlias)]  # fmt: skip
        return list(dict.fromkeys([*names, *imported]))

    @functools.cached_property
    def assigned(self) -> list[str]:
        return list(dict.fromkeys(name for part in self.parts for name in self.assigns(part)))

    @functools.cached_property
    def reads_outside(self) -> list[cst.Name]:
        """Return the reads outside the region that could see a value which the region assigns."""
        if not self.function:
            return []
        start = self.source.span(self.parts[0]).start
        repeats = any(isinstance(node, cst.For | cst.While) for node in self.source.ancestors(self.parts[0]))
        names = (name for name in self.reads(self.function.body) if name not in self.nodes)
        own = (name for name in names if name.value in self.assigned and self.source.home_of(name) is self.function)
        return [name for name in own if repeats or self.source.span(name).start.line >= start.line]

    @property
    def outputs(self) -> list[str]:
        read = {name.value for name in self.reads_outside}
        return [name for name in self.assigned if name in read]

    def seen(self, variable: str, first: Collection[cst.CSTNode] = ()) -> Evaluated | None:
        """Return the variable's value as seen at the mentions in `first` or, if those never ran, at any other."""
        scope = self.function or self.source.top_statement(self.parts[0])
        parameters = [param for param in parameters_of(scope) if param.name.value == variable] if self.function else []  # type: ignore[arg-type]
        mentions = [node for node in (*first, *walk(scope)) if isinstance(node, cst.Name) and node.value == variable]
        return next(filter(None, map(self.facts.of, [*mentions, *parameters])), None)

    @functools.cached_property
    def lifted(self) -> list[cst.BaseExpression]:
        """Return the expressions that stay in the caller: tensors, and numbers that are all it needs of a value."""
        tensors, is_sure = list[cst.BaseExpression](), True
        for part in self.parts:
            tensors += self._tensors_in(part, is_sure)
            is_effect = isinstance(only_statement(part), cst.Expr)
            is_sure &= not isinstance(part, cst.BaseCompoundStatement) and not is_effect
        names = self._mentions_beside(tensors)
        for variable in dict.fromkeys(name.value for name in names if name.value not in self.assigned):
            chains = [self._number_from(name) for name in names if name.value == variable]
            tensors += chains if None not in chains else []  # type: ignore[arg-type]
        return tensors

    @functools.cached_property
    def inputs(self) -> dict[str, list[cst.Name]]:
        """Return the variables that are passed into the region unchanged, with their mentions."""
        inputs: dict[str, list[cst.Name]] = {}
        defined: set[str] = set()
        mentions = set(self._mentions_beside(self.lifted))
        for part in self.parts:
            for name in self.reads(part):
                if name in mentions and name.value not in defined and self._is_bound_outside(name):
                    inputs.setdefault(name.value, []).append(name)
            if isinstance(part, cst.SimpleStatementLine | cst.With):
                defined.update(self.assigns(part))
        for name in self.reads_outside:  # one that is assigned only sometimes may keep its earlier value
            if name.value not in defined and self._is_bound_outside(name):
                inputs.setdefault(name.value, [name])
        return inputs

    @property
    def operations(self) -> list[cst.CSTNode]:
        """Return the tensor operations that the compiler would no longer see."""
        outside = {node for expression in self.lifted for node in walk(expression)}
        return [node for node in self.nodes if node not in outside and self._is_operation(node)]

    @functools.cached_property
    def _others_settings(self) -> set[str]:
        """Return the settings that the region does not store to, since only those can be read before it runs."""
        stores = (node for node in self.nodes if self.source.is_assigned(node))
        stored = {last_name(node.value if isinstance(node, cst.Subscript) else node) for node in stores}
        return set(self.settings) - stored

    def is_data(self, node: cst.CSTNode) -> bool:
        """Return whether the node is a tensor or a setting, and so has to be an argument."""
        state = node.value if isinstance(node, cst.Subscript) else node
        is_setting = isinstance(state, cst.Name | cst.Attribute) and last_name(state) in self._others_settings
        return self.facts.has_tensors(node) or (
            is_setting and self.facts.is_scalar(node) and not is_stream_or_address(last_name(state))
        )

    def _is_operation(self, node: cst.CSTNode) -> bool:
        if isinstance(node, cst.AugAssign):
            return self.facts.has_tensors(node.value) or bool(
                (seen := self.seen(last_name(node.target))) and Sort.TENSOR in seen.sorts
            )
        if isinstance(node, cst.Subscript):
            return self.source.is_assigned(node) and self.facts.has_tensors(node.value)
        if isinstance(node, cst.Call):
            is_work = node not in self.break_nodes and not _COMPUTES_NOTHING.match(last_name(node))
            return is_work and self.facts.has_tensors(node)
        is_operator = isinstance(node, cst.BinaryOperation | cst.UnaryOperation | cst.Comparison)
        return is_operator and self.facts.has_tensors(node)

    def _is_bound_outside(self, name: cst.Name) -> bool:
        if name.value not in self.assigned:
            return True
        assert self.function
        others = (node for node in self.variables(self.function.body) if node not in self.nodes)
        is_parameter = any(parameter.name.value == name.value for parameter in parameters_of(self.function))
        return is_parameter or any(other.value == name.value and self.source.is_assigned(other) for other in others)

    def _mentions_beside(self, lifted: Collection[cst.CSTNode]) -> list[cst.Name]:
        gone = {node for expression in lifted for node in walk(expression)}
        return [name for part in self.parts for name in self.reads(part) if name not in gone]

    def _tensors_in(self, node: cst.CSTNode, is_sure: bool) -> Iterator[cst.BaseExpression]:
        if isinstance(node, cst.BaseExpression) and self.is_data(node) and self._can_lift(node, is_sure):
            yield node
            return
        changes_mode = isinstance(node, cst.With) and any(
            Sort.TORCH in self.facts.sorts(getattr(item.item, "func", None)) for item in node.items
        )
        for child in node.children:
            yield from self._tensors_in(child, is_sure and not changes_mode and not isinstance(node, CONDITIONAL))

    def _can_lift(self, node: cst.BaseExpression, is_sure: bool) -> bool:
        names = [name for name in each_in(node, cst.Name) if self.source.is_read(name)]
        is_inner = any(self.source.home_of(name) in self.nodes or name.value in self.assigned for name in names)
        if is_inner or node is self.expression or any(part in self.break_nodes for part in walk(node)):
            return False
        if isinstance(node, cst.Name):
            return self.source.home_of(node) is None
        if isinstance(node, cst.Attribute) and not self.facts.has_tensors(node.value):
            return is_sure or not each_in(node, cst.Call)
        is_result = isinstance(self.source.parent(node), cst.Assign | cst.Return | cst.Expr)
        stays = isinstance(node, cst.Tuple | cst.List) or re.match(r"contiguous$|(new_)?empty", last_name(node))
        return is_sure and not is_result and not stays

    def _number_from(self, name: cst.Name) -> cst.BaseExpression | None:
        """Return the longest chain, such as `x.shape[-1]` or `self.tile`, that gives a plain value."""
        is_tensor, found = self.facts.has_tensors(name), None
        node: cst.CSTNode = name
        while True:
            parent = self.source.parent(node)
            if isinstance(parent, cst.Attribute) and parent.value is node:
                fits = self.source.is_read(parent) and (
                    node is not name or not is_tensor or parent.attr.value in METADATA
                )
            elif isinstance(parent, cst.Subscript | cst.Call) and node is not name and is_tensor:
                fits = node in (getattr(parent, "value", None), getattr(parent, "func", None))
                fits &= len(self.variables(parent)) == 1
            else:
                fits = False
            fits = fits and parent in self.nodes and parent not in self.break_nodes
            if not fits or is_stream_or_address(last_name(parent)):
                return found
            assert isinstance(parent, cst.BaseExpression)
            node, found = parent, parent if self.facts.is_scalar(parent) else found
