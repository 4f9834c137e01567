import importlib.util
import itertools
import os
import shutil
import subprocess
import sys
import textwrap
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

from compilecheck.commands.trace import Tracer
from compilecheck.fixing import strategies
from compilecheck.fixing.run import fix_with
from compilecheck.model.report import Outcome, Report, Result
from compilecheck.model.request import BACKENDS, CompileOptions, Job, Limits
from compilecheck.render import text
from compilecheck.rules.rule import Strategy
from compilecheck.runner.supervisor import Supervisor
from compilecheck.settings.policy import Policy

from . import vendor

_numbers = itertools.count()
_HEAD = "import torch\nimport vendor\nfrom vendor import lib\n"
_INPUTS = "\n\ndef example_inputs():\n    return (torch.randn(4, 8),)\n"


@pytest.fixture(scope="session")
def site(tmp_path_factory):
    """A folder in which `vendor` is installed."""
    folder = tmp_path_factory.mktemp("site")
    (folder / "vendor-1.dist-info").mkdir()
    shutil.copy(vendor.__file__, folder)
    command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", folder / vendor.PATH.name]
    subprocess.run(command, input=vendor.SOURCE, text=True, check=True)
    return folder


@pytest.fixture(scope="package")
def tracer(site):
    """One for all tests, since starting torch takes longer than most fixes."""
    variables = {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, (str(site), os.environ.get("PYTHONPATH"))))}
    with Supervisor(sys.executable, BACKENDS, Limits(), variables=variables) as supervisor:
        yield Tracer(supervisor, sys.executable, Limits(), Policy(), lambda job, entered: None)


@dataclass
class Fixed:
    result: Result
    path: Path
    before: bytes

    @property
    def code(self):
        return self.path.read_text(encoding="utf-8")

    @property
    def report(self):
        return text.render(Report("fix", {}, (self.result,)), width=10_000)

    def modules(self):
        """The original and the fixed file, imported."""
        original = self.path.with_stem(f"{self.path.stem}_original")
        name = self.path.stem.encode()
        original.write_bytes(self.before.replace(name, name + b"_original"))
        return _imported(original), _imported(self.path)

    def holds(self, *calls):
        """Uncompiled and under plain torch.compile, it does what the original does on calls that `fix` never saw."""
        assert self.result.outcome.value == "pass", self.report
        original, fixed = self.modules()
        calls = calls or [(torch.randn(6, 20),)]
        for backend in ("aot_eager", "inductor", None):
            torch._dynamo.reset()
            function = torch.compile(fixed.fn, fullgraph=True, backend=backend) if backend else fixed.fn
            for arguments in calls:
                torch.testing.assert_close(_outcome(function, arguments), _outcome(original.fn, arguments))
        return fixed

    def is_declined(self, reason):
        assert self.path.read_bytes() == self.before, self.report
        assert self.result.outcome.value == "findings"
        assert reason.id in [finding.declined for finding in self.result.findings], self.report


def _imported(path):
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = sys.modules[path.stem] = importlib.util.module_from_spec(spec)
    torch.manual_seed(0)
    spec.loader.exec_module(module)
    return module


def _outcome(function, arguments):
    copies = [
        one.detach().clone().requires_grad_(one.requires_grad) if torch.is_tensor(one) else one for one in arguments
    ]
    output = function(*copies)
    if torch.is_tensor(output) and output.requires_grad:
        output.square().sum().backward()
    return output, [(one, one.grad) for one in copies if torch.is_tensor(one)]


@pytest.fixture
def fix(tracer, site, tmp_path, monkeypatch):
    """Runs `fix --write` on a module with a target `fn`. Ops named `ops::x` get a namespace of their own."""
    monkeypatch.syspath_prepend(site)
    monkeypatch.syspath_prepend(tmp_path)
    # `vendor` stands for any kernel that allocates. Adapting it would leave the other strategies untested.
    monkeypatch.setitem(strategies._PROPOSERS, Strategy.ADAPT, lambda cause, context: iter(()))

    def fix(source, *, plain=False, backends=("aot_eager",), write=True, target="fn", cost=False, may_fail=False):
        path = source if isinstance(source, Path) else tmp_path / f"mended_{next(_numbers)}.py"
        if isinstance(source, str):
            source = textwrap.dedent(source).replace('"ops', f'"{path.stem}').replace(".ops.ops.", f".ops.{path.stem}.")
            source = (_HEAD + source + ("" if "def example_" in source else _INPUTS)).encode()
        if isinstance(source, bytes):
            path.write_bytes(source)
        name, start = (path.stem, tmp_path) if path.parent == site else (path.name, path.parent)
        before, job = path.read_bytes(), Job(f"{name}:{target}", str(start), CompileOptions(backends))
        fixed = Fixed(fix_with(tracer, job, lambda doing: None, write=write, plain=plain, cost=cost), path, before)
        print(fixed.report)
        assert may_fail or fixed.result.outcome is not Outcome.INTERNAL_ERROR
        return fixed

    return fix


both_ways = pytest.mark.parametrize("plain", [False, True], ids=["compilecheck", "plain"])
