"""Writes a `--repro` script for each silently wrong result, which needs only torch and the user's module."""

import ast
import dataclasses
import keyword
import os
import re
import textwrap
from collections.abc import Iterator, Sequence
from pathlib import Path

from ...model.audit import Argument, KernelKind, Op
from ...model.errors import UsageError
from ...model.events import Event, Imported, TargetLoaded, last
from ...model.files import write_atomically
from ...model.report import Finding, Result
from ...model.request import Job
from ...rules import correctness
from ...rules.correctness.verdict import Verdict

_HEADER = "# Written by compilecheck. It fails for as long as the fault is there.\n#\n"
_SOURCES = (
    "values/tensors.py",
    "values/tolerance.py",
    "kernels/memory.py",
    "kernels/passes.py",
    "kernels/randomness.py",
    "probes/audit/addresses.py",
    "probes/audit/script_parts.py",
)
"""A script's definitions are taken from these modules. They are read as text, since they import torch."""
_MODE_IMPORT = "from torch.utils._python_dispatch import TorchDispatchMode"
_FACTORIES = ("arguments", "later_arguments")


class ScriptFolder:
    def __init__(self, path: Path) -> None:
        """Create the folder now, so that a wrong path fails before the check runs."""
        try:
            path.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UsageError(f"--repro: cannot make the folder `{path}`: {error.strerror}.") from None
        if not os.access(path, os.W_OK):
            raise UsageError(f"--repro: `{path}` cannot be written.")
        self._path = path
        self._written: set[Path] = set()

    def add(self, result: Result, events: Sequence[Event], job: Job) -> Result:
        imported, loaded = last(events, Imported), last(events, TargetLoaded)
        verdicts = {_identity(verdict.finding): verdict for verdict in correctness.verdicts(events)}

        def with_script(finding: Finding) -> Finding:
            verdict = verdicts.get(_identity(finding))
            if not (verdict and verdict.script and imported and loaded):
                return finding
            if opaque := next((arg for call in verdict.calls for arg in call if arg.source is None), None):
                note = f"There is no script for it, because `{opaque.name}` cannot be written as Python."
                return dataclasses.replace(finding, notes=(*finding.notes, note))
            if verdict.op and "<locals>" in verdict.op.name:
                return dataclasses.replace(finding, notes=(*finding.notes, "There is no script for a local class."))
            name = verdict.op.name if verdict.op else f"{imported.module}.{loaded.name}"
            path = self._unused(f"{name}_{finding.rule}")
            source = _script(verdict, imported, job, self._path.resolve())
            write_atomically(path, source.encode(errors="backslashreplace"))
            return dataclasses.replace(finding, repro=str(path))

        return dataclasses.replace(result, findings=tuple(map(with_script, result.findings)))

    def _unused(self, name: str) -> Path:
        """Return a free path for a script. A script from an earlier run is replaced; any other file is not."""
        stem, number = re.sub(r"\W+", "_", name)[-150:].lstrip("_"), 1
        path = self._path / f"{stem}.py"
        while path in self._written or not _may_replace(path):
            number += 1
            path = self._path / f"{stem}_{number}.py"
        self._written.add(path)
        return path


def _may_replace(path: Path) -> bool:
    try:
        with path.open(errors="replace") as file:
            return file.read(len(_HEADER)) == _HEADER
    except OSError:
        return not os.path.lexists(path)


def _gpu_in(verdict: Verdict) -> str | None:
    places = (re.search("@(cuda[:0-9]*)", argument.spelling) for argument in verdict.calls[0])
    return next((place[1] for place in places if place), None)


def _identity(finding: Finding) -> object:
    return finding.rule, finding.message, finding.location


def _script(verdict: Verdict, imported: Imported, job: Job, folder: Path) -> str:
    finding, device = verdict.finding, job.device or _gpu_in(verdict)
    subject = _op(verdict.op) if verdict.op else _target(imported, verdict.calls[0], device)
    autocast = f"torch.autocast({(device or 'cpu').partition(':')[0]!r}, torch.{job.autocast}).__enter__()\n"
    parts = [
        subject,
        *map(_factory, _FACTORIES, verdict.calls),
        "torch.set_grad_enabled(False)\n" * job.no_grad + autocast * bool(job.autocast) + verdict.script.strip(),
    ]
    imports, definitions = _needed_by("\n".join(parts))
    remarks = (f"{finding.rule}: {finding.message}.", *finding.evidence)
    comment = "".join(f"# {line}\n" for remark in remarks for line in textwrap.wrap(_printable(remark), 110))
    opening = _HEADER + comment + "\n".join(_imports(imported, folder, imports))
    return "\n\n\n".join([opening, *definitions, *parts]) + '\nprint("The fault does not show.")\n'


def _needed_by(script: str) -> tuple[list[str], list[str]]:
    """Return the imports and the definitions from `_SOURCES` that the script uses, directly or through others."""
    statements = []
    for name in _SOURCES:
        text = (Path(__file__).parents[2] / name).read_text(encoding="utf-8")
        statements += [(node, text.splitlines()) for node in ast.parse(text).body if not getattr(node, "level", 0)]
    names, needed = _names_in(ast.parse(script), ast.Load) - _names_bound(*ast.parse(script).body), set()
    while found := [node for node, _ in statements if node not in needed and _names_bound(node) & names]:
        needed.update(found)
        names |= {name for node in found for name in _names_in(node, ast.Load)}
    imports, definitions = {_MODE_IMPORT} if "TorchDispatchMode" in names else set(), []
    for node, lines in statements:
        if node in needed and isinstance(node, ast.Import | ast.ImportFrom):
            imports.add(ast.unparse(node))
        elif node in needed:
            first = min(part.lineno for part in (node, *getattr(node, "decorator_list", ())))
            definitions.append("\n".join(lines[first - 1 : node.end_lineno]))
    return sorted(imports), definitions


def _names_in(node: ast.AST, context: type[ast.expr_context]) -> set[str]:
    return {part.id for part in ast.walk(node) if isinstance(part, ast.Name) and isinstance(part.ctx, context)}


def _names_bound(*statements: ast.stmt) -> set[str]:
    names = set()
    for node in statements:
        if isinstance(node, ast.Import | ast.ImportFrom):
            names |= {alias.name for alias in node.names}
        else:
            names |= {node.name} if isinstance(node, ast.FunctionDef | ast.ClassDef) else _names_in(node, ast.Store)
    return names


def _printable(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text)


def _imports(imported: Imported, folder: Path, needed: Sequence[str]) -> Iterator[str]:
    def beside(path: str) -> str:
        return f"str(HERE / {os.path.relpath(path, folder)!r})"

    yield from ("import importlib.machinery", "import importlib.util") if imported.file else ("import importlib",)
    yield from dict.fromkeys(("import random", "import sys", "from pathlib import Path", "import torch", *needed))
    yield from ("", "HERE = Path(__file__).resolve().parent")
    yield f"sys.path[:0] = [{', '.join(map(beside, imported.folders))}]"
    yield from ("random.seed(0)", "torch.manual_seed(0)")
    if imported.file:
        yield f"loader = importlib.machinery.SourceFileLoader({imported.module!r}, {beside(imported.file)})"
        yield "module = importlib.util.module_from_spec(importlib.util.spec_from_loader(loader.name, loader))"
        yield from ("sys.modules[loader.name] = module", "loader.exec_module(module)")
    else:
        yield f"module = importlib.import_module({imported.module!r})"


def _attribute(owner: str, path: str) -> str:
    for name in path.split("."):
        is_plain = name.isidentifier() and not keyword.iskeyword(name)
        owner = f"{owner}.{name}" if is_plain else f"getattr({owner}, {name!r})"
    return owner


def _op(op: Op) -> str:
    if op.module:
        function = _attribute(f"sys.modules[{op.module!r}]", op.whole_name)
        call = {KernelKind.FUNCTION: "(**args)", KernelKind.BACKWARD: ".backward(*unpacked(args))"}
        return f"def op(**args):\n    return {function}{call.get(op.kind, '.apply(*args.values())')}"
    path = op.name.replace("::", ".")
    return f"op = {_attribute('torch.ops', path if path.count('.') > 1 else f'{path}.default')}"


def _target(imported: Imported, arguments: Sequence[Argument], device: str | None) -> str:
    target = _attribute("module", imported.attribute)
    if imported.built_with is not None:
        target = f"{target}({imported.built_with})"
    if imported.is_module and device:
        target = f"{target}.to({device!r})"
    keywords = [argument.name for argument in arguments if argument.by_keyword]
    passed = "*args.values()"
    if keywords:
        passed = f"*list(args.values())[:-{len(keywords)}], **dict(list(args.items())[-{len(keywords)}:])"
    target = _attribute(target, imported.method) if imported.method else target
    return f"target = {target}\n\n\ndef call(function, args):\n    return function({passed})"


def _factory(name: str, arguments: Sequence[Argument]) -> str:
    entries = "".join(textwrap.indent(f"{argument.name!r}: {argument.source},\n", " " * 8) for argument in arguments)
    return f"def {name}():\n    torch.manual_seed(0)\n    return {{\n{entries}    }}"
