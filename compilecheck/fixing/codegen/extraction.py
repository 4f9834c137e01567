"""Moves a region into a function of its own."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import libcst as cst

from ...model.fixing import Evaluated
from .patch import Patch, Replacement, definition, filled, replaced, statements
from .region import Region
from .source import each_in, last_name, only_statement, parameters_of
from .spelling import bracketed, in_ascii, snake_case, unused_name

_OWNERS = ("self", "cls")


@dataclass(frozen=True)
class Parameter:
    name: str
    argument: cst.BaseExpression
    seen: Evaluated | None
    original: cst.Param | None = None


class Extraction:
    def __init__(self, region: Region) -> None:
        self.region, self._source = region, region.source
        self._renamed: dict[cst.CSTNode, Replacement] = {}
        self._variables_inside: dict[str, str] = {}
        gone = {name for expression in region.lifted for name in each_in(expression, cst.Name)}
        names = (node for node in region.nodes if isinstance(node, cst.Name) and node not in gone)
        self._taken = {name.value for name in names if self._source.is_read(name) or self._source.is_assigned(name)}
        self._taken |= {"torch", "compilecheck"}
        found = [*self._variables(), *self._expressions()]
        self.parameters = [parameter for _, parameter in sorted(found, key=lambda pair: pair[0])]

    def patch(
        self,
        name: str,
        annotate: Callable[[Parameter], str] = lambda parameter: parameter.name,
        pass_as: Callable[[Parameter], cst.BaseExpression] = lambda parameter: parameter.argument,
        opening: str = "",
        packed: tuple[str, str] = ("_", "_"),
    ) -> Patch:
        """Return the edit. The result goes through the `packed` templates, in the new function, then in its caller."""
        region, patch = self.region, Patch(self._source)
        body = cst.IndentedBlock([*statements(opening), *self._body(packed[0])])
        header = bracketed(f"def {name}", list(map(annotate, self.parameters)), ":\n    pass", self._source)
        patch.define_before(region.parts[0], [definition(header).with_changes(body=body)])
        call = filled(packed[1], cst.Call(cst.Name(name), [cst.Arg(pass_as(param)) for param in self.parameters]))
        for statement in region.statements:
            patch.replace(statement, [])
        if region.expression:
            patch.replace(region.expression, call)
            return patch
        stand_in = "return _" if region.returns else f"{', '.join(region.outputs)} = _" if region.outputs else "_"
        line = statements(stand_in)[0]
        blank = [leading for leading in getattr(region.statements[0], "leading_lines", ()) if not leading.comment]
        line = replaced(line, {each_in(line, cst.Name)[-1]: call}).with_changes(leading_lines=blank)
        patch.replace(region.statements[-1], line)
        return patch

    def _body(self, packing: str) -> list[cst.BaseStatement]:
        region = self.region
        body = [replaced(statement, self._renamed) for statement in region.statements]
        if body:
            comments = [line for line in getattr(body[0], "leading_lines", ()) if line.comment]
            body[0] = body[0].with_changes(leading_lines=comments)
        if region.expression:
            body.append(
                cst.SimpleStatementLine([cst.Return(filled(packing, replaced(region.expression, self._renamed)))])
            )
        elif region.outputs and not region.returns:
            outputs = cst.parse_expression(", ".join(self._variables_inside.get(name, name) for name in region.outputs))
            body.append(cst.SimpleStatementLine([cst.Return(filled(packing, outputs))]))
        declarations = each_in(region.function or cst.Pass(), cst.Global)
        declared = (item.name.value for statement in declarations for item in statement.names)
        assigned = {
            node.value for node in region.nodes if isinstance(node, cst.Name) and self._source.is_assigned(node)
        }
        if not any(isinstance(only_statement(statement), cst.Global) for statement in body):
            names = [name for name in declared if name in assigned]
            body[:0] = statements(f"global {', '.join(names)}") if names else []
        return body

    def _variables(self) -> Iterator[tuple[tuple[int, int], Parameter]]:
        region = self.region
        originals = {param.name.value: param for param in parameters_of(region.function)} if region.function else {}
        for variable, mentions in region.inputs.items():
            seen, name = region.seen(variable, mentions), variable
            if variable in _OWNERS or not variable.isascii():  # a schema takes neither
                owner = snake_case(seen.class_name) if seen and variable == "self" else "owner"
                name = self._fresh(owner if variable in _OWNERS else variable)
                mentioned = (use for part in region.parts for use in region.variables(part) if use.value == variable)
                self._variables_inside[variable] = name
                self._renamed |= dict.fromkeys(mentioned, cst.Name(name))
            order = (0, 0) if variable in _OWNERS else self._position(mentions[0])
            yield order, Parameter(name, cst.Name(variable), seen, originals.get(variable))

    def _expressions(self) -> Iterator[tuple[tuple[int, int], Parameter]]:
        names: dict[str, str] = {}
        for expression in self.region.lifted:
            bare = expression if isinstance(expression, cst.GeneratorExp) else expression.with_changes(lpar=[], rpar=[])
            if (code := self._source.code(bare)) not in names:
                names[code] = self._name_for(expression)
                yield self._position(expression), Parameter(names[code], bare, self.region.facts.of(expression))
            self._renamed[expression] = cst.Name(names[code])

    def _position(self, node: cst.CSTNode) -> tuple[int, int]:
        start = self._source.span(node).start
        return start.line, start.column

    def _name_for(self, expression: cst.BaseExpression) -> str:
        parent = self._source.parent(expression)
        root = next((name.value for name in self.region.variables(expression) if name.value != "self"), "")
        attributes = [node.attr.value for node in each_in(expression, cst.Attribute)]
        tail = (attributes[0] if attributes else last_name(expression)).strip("_")
        tail = "size" if tail == "shape" and isinstance(expression, cst.Subscript) else tail
        if isinstance(parent, cst.Arg) and parent.keyword:
            wanted = [parent.keyword.value.lower()]
        elif self.region.facts.has_tensors(expression) and not isinstance(expression, cst.Attribute | cst.Name):
            wanted = [root, f"{root}_{tail}" if root and tail else ""]
        else:
            wanted = [tail.lower() if tail.isupper() else tail, f"{root}_{tail}"]
        return self._fresh(next((name for name in wanted if name and name not in self._taken), wanted[0] or "operand"))

    def _fresh(self, wanted: str) -> str:
        self._taken.add(name := unused_name(in_ascii(wanted) or "value", self._taken, "_"))
        return name
