import itertools
import sys
import textwrap

import pytest

from compilecheck.commands.bench import bench_with
from compilecheck.commands.trace import Tracer
from compilecheck.model.report import Report
from compilecheck.model.request import BenchTask, CompileOptions, Job, Limits
from compilecheck.render import text
from compilecheck.settings.policy import Policy

from ...support import shared_supervisor

_numbers = itertools.count()


@pytest.fixture
def bench(tmp_path):
    """Runs `bench` on a module with a target `fn`. No test asserts how long anything takes."""

    def bench(source, backend="aot_eager", specs=(), no_grad=False):
        path = tmp_path / f"timed_{next(_numbers)}.py"
        path.write_text(f"import torch\n{textwrap.dedent(source)}\n")
        job = Job(
            f"{path.name}:fn", str(tmp_path), CompileOptions((backend,)), specs, task=BenchTask(0.05), no_grad=no_grad
        )
        result, _ = bench_with(Tracer(shared_supervisor(), sys.executable, Limits(), Policy(), lambda *_: None), job)
        print(text.render(Report("bench", {}, (result,)), verbose=True))
        assert not [gap for gap in result.not_checked if "measuring it raised" in gap.reason]
        return result

    return bench


def found(result, rule):
    assert result.bench, result
    return [finding for finding in result.findings if finding.rule == rule]
