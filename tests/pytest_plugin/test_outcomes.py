"""The plugin changes a test's outcome only for a finding, and says what it could not watch."""

import json

import pytest

CONFTEST = """
import torch
from kernels import *

def broken_in_conftest(x):
    print("conftest")
    return x + 1

compiled(broken_in_conftest)(torch.ones(3))
"""
WARMED = """
import gc, unittest, weakref
import pytest
import torch
from torch._dynamo.testing import CompileCounter
from kernels import *

X = torch.ones(3)
counter = CompileCounter()
no_compile = lambda: torch.compiler.set_stance("fail_on_recompile")

def counted(x): return x * 3
def scaled(x): return x * 4
def halved(x): return x / 2
def shifted(x, tag): return x + len(tag)

at_import, broken_at_import = compiled(halved), compiled(trailing)
at_import(X)
broken_at_import(X.clone())

@pytest.fixture(scope="module")
def warm():
    functions = compiled(clean), compiled(noisy), compiled(looped)
    for fn in functions:
        fn(X)
    return functions

def test_import():
    with no_compile(): at_import(X)

def test_broken_at_import(): broken_at_import(X.clone())

def test_fixture(warm):
    with no_compile(): warm[0](X)

@pytest.mark.compilecheck(max_recompiles=0)
def test_fixture_with_a_limit(warm):
    frames = torch._dynamo.utils.counters["frames"]["total"]
    warm[0](X)
    assert torch._dynamo.utils.counters["frames"]["total"] == frames

@pytest.mark.compilecheck(max_recompiles=1)
def test_sizes_go_on_from_the_fixture(warm):
    for size in (3, 4, 5):
        warm[0](torch.ones(size))

def test_warm_break(warm):
    with no_compile(): warm[1](X)

def test_warm_abandoned_frame(warm):
    with no_compile(): warm[2](X)

@pytest.mark.compilecheck(allow="data-dependent")
def test_allowed_abandoned_frame(warm):
    compiled(clean)(X)
    with no_compile(): warm[2](X)

@pytest.mark.parametrize("turn", "ab")
def test_earlier_test(turn):
    torch.compile(counted, backend=counter)(X)
    assert counter.frame_count == 1

def test_a_recompile_is_still_an_error(warm):
    with torch._dynamo.config.patch(error_on_recompile=True), pytest.raises(torch._dynamo.exc.RecompileError):
        warm[0](X.double())

@pytest.mark.parametrize("length", range(9))
def test_fullgraph_keeps_its_limit(length):
    fn = compiled(shifted, fullgraph=True)
    if length < 8:
        fn(X, "a" * length)
    else:
        with pytest.raises(torch._dynamo.exc.FailOnRecompileLimitHit):
            fn(X, "a" * length)

class Case(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        cls.functions = [compiled(scaled)]
        cls.functions[0](X)

    def test_class(self):
        with no_compile(): self.functions[0](X)

@pytest.mark.parametrize("fullgraph", [True, False])
def test_no_tensor_is_kept(fullgraph):
    def step():
        batch = torch.ones(3)
        try:
            compiled(refused if fullgraph else picky, fullgraph=fullgraph)(batch)
        except Exception:
            pass
        return weakref.ref(batch)
    batch = step()
    gc.collect()
    assert batch() is None

def test_a_reset_is_obeyed(warm):
    compiled(clean)(X)
    torch._dynamo.reset()
    with no_compile(), pytest.raises(RuntimeError, match="fail_on_recompile"):
        warm[2](X)
"""


def test_warmed_tests_keep_their_outcomes_and_are_charged_with_the_breaks_they_run(pytester, suite):
    pytester.makeconftest(CONFTEST)
    run = suite(WARMED, "--compilecheck")
    assert {test: message.split("\n")[0] for test, message in run.failures.items()} == {
        "test_broken_at_import": "Failed: compilecheck: other-break",
        "test_warm_break": "Failed: compilecheck: side-effect",
        "test_warm_abandoned_frame": "Failed: compilecheck: data-dependent",
    }
    gaps = [gap["what"] for gap in run.report["results"][0]["not_checked"]]
    assert gaps == ["side-effect at conftest.py:5, in an import or a hook, outside any test"]


def test_a_marker_alone_sees_what_was_compiled_at_import(suite):
    run = suite("""
        import pytest, torch
        from kernels import *
        pytestmark = pytest.mark.compilecheck
        functions = {fn.__name__: compiled(fn) for fn in (clean, noisy, looped)}
        for fn in functions.values():
            fn(torch.ones(3))

        def test_no_compile():
            with torch.compiler.set_stance("fail_on_recompile"):
                for fn in functions.values():
                    fn(torch.ones(3))

        @pytest.mark.parametrize("name", functions)
        def test_it(name): functions[name](torch.ones(3))
    """)
    assert list(run.failures) == ["test_it[noisy]", "test_it[looped]"]
    assert "not checked: `noisy`, in test_it.py::test_no_compile" in run.summary
    assert "compiled nothing" not in run.summary


UNWATCHED = """
import multiprocessing, subprocess, sys, unittest
import pytest
import torch
from kernels import *

X = torch.ones(3)

class Case(unittest.TestCase):
    @classmethod
    def setUpClass(cls): compiled(noisy)(X)
    def test_class(self): compiled(clean)(X)

@pytest.fixture
def breaks_afterwards():
    yield
    compiled(locked)(X)

def test_teardown(breaks_afterwards): pass

def test_child():
    subprocess.run([sys.executable, "-c", "import torch._dynamo", "--token=secret"], check=True)

def test_child_without_torch():
    subprocess.run([sys.executable, "-c", "pass"], check=True)

def test_fork():
    fork = multiprocessing.get_context("fork").Process(target=compiled(looped), args=(X,))
    fork.start()
    fork.join()

def test_data_loader():
    assert len(list(torch.utils.data.DataLoader([1, 2], num_workers=1, multiprocessing_context="fork"))) == 2

def test_disabled():
    with torch._dynamo.config.patch(disable=True):
        compiled(refused)(X)

def test_stance():
    with torch.compiler.set_stance("force_eager"):
        compiled(refused)(X)

def test_variable(monkeypatch):
    monkeypatch.setenv("TORCHDYNAMO_DISABLE", "1")
    compiled(refused)(X)
"""


@pytest.mark.slow
def test_what_counts_against_no_test_is_listed_as_not_checked(suite):
    run = suite(UNWATCHED, "--compilecheck", "-n", "1")
    assert (run.status, run.failures) == (0, {})
    assert sorted(gap["what"] for gap in run.report["results"][0]["not_checked"]) == [
        "a child process, in test_it.py::test_child",
        "calls that ran uncompiled, in test_it.py::test_disabled",
        "calls that ran uncompiled, in test_it.py::test_stance",
        "calls that ran uncompiled, in test_it.py::test_variable",
        "data-dependent at kernels.py:18, in a fork in test_it.py::test_fork",
        "lock at kernels.py:27, in the teardown of test_it.py::test_teardown",
        "side-effect at kernels.py:12, in the set-up of test_it.py::Case",
    ]
    assert "secret" not in run.summary


def test_an_error_of_ours_fails_the_session_and_no_test(suite):
    source = """
        from compilecheck.pytest_plugin import judging
        judging.findings_in = lambda *_: 1 / 0
        def test_it(): pass
    """
    run = suite(source, "--compilecheck")
    assert (run.status, run.failures) == (pytest.ExitCode.INTERNAL_ERROR, {})
    assert "ZeroDivisionError" in run.summary


@pytest.mark.parametrize(
    ("source", "arguments", "succeeds"),
    [
        ("def test_it(): pass", (), True),
        ("import torch, kernels\ndef test_it(): kernels.compiled(kernels.noisy)(torch.ones(3))", (), True),
        ("import absent", (), False),
        ("def test_it(): assert False", (), False),
        ("def test_it(): raise KeyboardInterrupt", (), False),
        ("def test_it(): pass", ("absent.py",), False),
        ("def test_it(): pass", ("-k", "absent"), False),
    ],
    ids=["pass", "finding", "collection", "own-failure", "interrupted", "usage", "no-tests"],
)
def test_sarif_claims_success_only_if_nothing_but_findings_failed(pytester, suite, source, arguments, succeeds):
    suite(source, "--compilecheck", "--compilecheck-format=sarif", *arguments)
    (invocation,) = json.loads((pytester.path / "report.json").read_text())["runs"][0]["invocations"]
    assert invocation["executionSuccessful"] is succeeds
