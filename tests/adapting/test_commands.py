import json
import os
import sys
from pathlib import Path

import pytest

from compilecheck.commands.bench import bench_with
from compilecheck.commands.trace import Tracer
from compilecheck.fixing.run import fix_with
from compilecheck.model.report import Adapted, Mechanism, Obstacle, Outcome, Report
from compilecheck.model.request import BenchTask, CompileOptions, Job, Limits
from compilecheck.render import formats, text
from compilecheck.runner.supervisor import Supervisor
from compilecheck.settings.policy import Policy

from .. import warm
from ..support import run, trace

MODEL = """
    import torch

    import gadgets

    layer = gadgets.Layer()


    def fn(x):
        hidden = layer(x)
        return gadgets.clipped(hidden).sum()


    def example_inputs():
        return (torch.randn(4, 8, requires_grad=True),)
"""
GATE = Adapted("gadgets.Gate", Mechanism.KEPT_GRAPH, Obstacle.ON_THE_CPU)


@pytest.fixture(scope="module")
def supervisor(site):
    variables = {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, (str(site), os.environ.get("PYTHONPATH"))))}
    with Supervisor(sys.executable, ("aot_eager",), Limits(), variables=variables) as supervisor:
        yield supervisor


@pytest.fixture
def tracer(supervisor):
    return Tracer(supervisor, sys.executable, Limits(), Policy(), lambda job, entered: None)


def job(path, name="fn", **options):
    return Job(f"{path.name}:{name}", str(path.parent), CompileOptions(("aot_eager",)), **options)


def test_each_call_into_a_library_is_one_finding_at_the_users_line(tracer, write):
    result, _ = tracer.check(job(write("model.py", MODEL)))
    found = [(finding.location.line, finding.library, finding.adapt, finding.fixable) for finding in result.findings]
    assert found == [(9, "gadgets", "gadgets", True), (10, "gadgets", "gadgets", True)]
    first, report = result.findings[0], Report("trace", {}, (result,))
    assert "`Gate`" in first.message
    assert 'compilecheck.adapt("gadgets")' in first.remedy
    assert {os.path.basename(cause.location.file) for cause in first.causes} == {"gadgets.py"}
    assert f"gadgets.py:{first.causes[-1].location.line})" in text.render(report, verbose=True, width=10_000)


def test_ignoring_one_rule_leaves_the_calls_other_causes(supervisor, tracer, write):
    path = write("model.py", MODEL)
    shown = tracer.check(job(path))[0].findings[0]
    ignoring = Tracer(supervisor, sys.executable, Limits(), Policy(ignored=frozenset({shown.rule})), lambda *_: None)
    left = ignoring.check(job(path))[0].findings[0]
    assert (left.location, left.rule != shown.rule) == (shown.location, True)


def test_a_librarys_layer_is_reported_and_fixed_where_the_user_makes_it(tracer, write):
    path = write("model.py", MODEL)
    (finding,) = tracer.check(job(path, "layer"))[0].findings
    assert (finding.location.file, finding.location.line, finding.library) == ("model.py", 5, "gadgets")
    assert fix_with(tracer, job(path, "layer"), print, write=True, plain=False).outcome is Outcome.PASS
    assert 'import gadgets\n\n\ncompilecheck.adapt("gadgets")\n' in path.read_text()


def test_the_report_lists_each_adapted_kernel_in_every_format(tracer, write):
    result, _ = tracer.check(job(write("model.py", MODEL), adapt=("gadgets",)))
    assert (result.outcome, result.adapted[0], len(result.adapted)) == (Outcome.PASS, GATE, 2)
    for name in ("text", "markdown", "html"):
        assert "rules out CUDA" in " ".join(formats.render(Report("trace", {}, (result,)), name, Path()).split())


def test_bench_times_the_adapted_target(tracer, write):
    result, _ = bench_with(tracer, job(write("model.py", MODEL), adapt=("gadgets",), task=BenchTask(0.1)))
    assert (result.backends["aot_eager"].graphs, result.adapted[0]) == (1, GATE)


def test_only_the_users_own_break_is_left_once_the_library_is_adapted(tracer, write):
    path = write("model.py", MODEL.replace("hidden = layer(x)", "print(x); hidden = layer(x)"))
    assert [finding.rule for finding in tracer.check(job(path, adapt=("gadgets",)))[0].findings] == ["side-effect"]


def test_a_refusal_is_reported_with_its_reason(tracer, write):
    path = write("model.py", MODEL.replace("hidden = layer(x)", "hidden = x; gadgets.describe(x.detach())"))
    (finding,) = tracer.check(job(path, adapt=("gadgets",)))[0].findings
    assert (finding.adapt, finding.location.line) == (None, 9)
    assert "`gadgets.describe`: it returns" in finding.notes[0]


def test_fix_writes_one_line_and_proves_the_gradients(tracer, write):
    path = write("model.py", MODEL)
    result = fix_with(tracer, job(path), print, write=True, plain=False)
    added = [line[1:] for line in result.fix.diff.splitlines()[2:] if line.startswith("+") and line[1:]]
    assert (result.outcome, added) == (Outcome.PASS, ["import compilecheck", 'compilecheck.adapt("gadgets")'])
    assert "gradients" in result.fix.proved[0]


def test_plain_torch_declines_a_library_with_its_own_gradient(tracer, write):
    result = fix_with(tracer, job(write("model.py", MODEL)), print, write=False, plain=True)
    assert (result.fix.diff, all(finding.declined for finding in result.findings)) == ("", True)


def test_fix_adapts_a_function_of_the_users_that_keeps_an_object(tracer, write):
    source = """
        import zlib

        import torch


        class Stamp(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                ctx.stamp = zlib.compressobj(), 2.0 if x.sum() > 0 else 3.0
                return x * ctx.stamp[1]

            @staticmethod
            def backward(ctx, grad):
                return grad * ctx.stamp[1]


        def fn(x):
            return Stamp.apply(x).sin()


        def example_inputs():
            return (torch.randn(4, 8, requires_grad=True),)
    """
    path = write("own.py", source)
    assert fix_with(tracer, job(path), print, write=True, plain=False).outcome is Outcome.PASS
    assert "@compilecheck.adapt\nclass Stamp" in path.read_text()


def test_an_unknown_package_is_named(write):
    write("plain.py", "def fn(x):\n    return x\n")
    (result,) = trace("plain.py:fn", "-i", "f32[2]", "--adapt", "no_such_kernels").values()
    assert "cannot adapt `no_such_kernels`" in result["problem"]["message"]


TRAINING = "import torch, model\ntorch.compile(model.fn, backend='aot_eager')(*model.example_inputs()).backward()\n"


@pytest.mark.parametrize("package", [None, "gadgets"])
def test_run_advises_adapt_and_takes_it_from_the_settings(site, write, monkeypatch, package):
    write("model.py", MODEL), write("train.py", TRAINING)
    write("pyproject.toml", f"[tool.compilecheck]\nadapt = {[package] if package else []}\n")
    monkeypatch.setenv("PYTHONPATH", str(site), prepend=os.pathsep)
    run("run", "--format", "json", "-o", "report.json", "train.py")
    (result,) = json.loads(Path("report.json").read_text())["results"]
    if package:
        assert (result["outcome"], result["adapted"][0]["kernel"]) == ("pass", "gadgets.Gate")
    else:
        errors = (found for found in result["findings"] if found["severity"] == "error")
        assert sorted((found["location"]["line"], found["adapt"]) for found in errors) == [
            (9, "gadgets"),
            (10, "gadgets"),
        ]


def test_the_plugin_takes_it_from_the_settings(site, write, monkeypatch):
    write("model.py", MODEL), write("pyproject.toml", '[tool.compilecheck]\nadapt = "gadgets"\n')
    write("test_model.py", "def test_it():\n    " + TRAINING.replace("\n", "\n    "))
    monkeypatch.setenv("PYTHONPATH", str(site), prepend=os.pathsep)
    assert warm.python("-m", "pytest", "--compilecheck").returncode == 0
