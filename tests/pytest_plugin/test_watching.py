import functools

import pytest

SUITE = """
import threading
import unittest
import pytest
import torch
from kernels import *

shared, limited = compiled(noisy), compiled(tagged)
X = torch.ones(3)

@pytest.fixture(scope="module")
def warm():
    fn = compiled(looped)
    fn(X)
    return fn

@pytest.fixture
def result():
    return shared(X)

def test_clean(): compiled(clean)(X)
def test_no_compile(): noisy(X)
def test_shared_1(): shared(X)
def test_shared_2(): shared(X)
def test_warm_1(warm): warm(X)
def test_warm_2(warm): warm(X)
def test_warm_unused(warm): pass
def test_function_fixture(result): pass
def test_trailing(): compiled(trailing)(X.clone())
def test_skipped_frame(): list(compiled(generator)(X))
def test_skipped_frame_again(): list(compiled(generator)(X))
def test_comment(): compiled(excused)(X)
def test_fallback(): with_fallback(X)

def test_thread():
    thread = threading.Thread(target=shared, args=(X,))
    thread.start()
    thread.join()

@pytest.mark.parametrize("letter", "abc")
def test_within_limit(letter):
    for count in range(1, 6):
        limited(X, letter * count)

def test_limit():
    for count in range(12):
        limited(X, "z" * count)

def test_limit_again():
    for count in range(12):
        limited(X, "z" * count)

@pytest.mark.compilecheck(max_recompiles=0)
@pytest.mark.parametrize("turn", "ab")
def test_sizes(turn):
    for size in (4, 5):
        compiled(clean)(torch.ones(size))

def test_own_failure():
    shared(X)
    assert 1 == 2

def test_skips_itself():
    shared(X)
    pytest.skip("not here")

def test_expected_error():
    with pytest.raises(torch._dynamo.exc.Unsupported):
        compiled(refused, fullgraph=True)(X)

def test_real_exception():
    with pytest.raises(ValueError):
        compiled(picky)(X)

def test_traced_exception(): compiled(raises_only_traced)(X)

@pytest.mark.xfail
def test_xpass(): compiled(trailing)(X.clone())

@pytest.mark.xfail(strict=False)
def test_lenient_xpass(): compiled(trailing)(X.clone())

@pytest.mark.xfail(False, reason="only elsewhere")
def test_xfail_does_not_apply(): compiled(trailing)(X.clone())

@pytest.mark.xfail(strict=True)
def test_xfail(): assert compiled(trailing)(X.clone())

@pytest.mark.compilecheck(max_recompiles=0)
def test_two_builtin_modules(): compiled(torch.nn.ReLU())(compiled(torch.nn.Linear(3, 3))(X))

@pytest.mark.compilecheck(max_recompiles=0)
@pytest.mark.parametrize("turn", "ab")
def test_late_fixture(request, turn):
    limited(X, "a")
    request.getfixturevalue("tmp_path_factory")
    limited(X, "ab")

def test_runs_once(capsys):
    compiled(excused)(X)
    assert capsys.readouterr().out == "noise\\n"

@pytest.mark.compilecheck(enabled=False)
def test_turned_off(): compiled(locked)(X)

class Case(unittest.TestCase):
    def test_case_clean(self): compiled(clean)(X)
    def test_case_break(self): shared(X)
    def test_case_own_failure(self):
        shared(X)
        self.assertEqual(1, 2)
    def test_case_expected_error(self):
        with self.assertRaises(torch._dynamo.exc.Unsupported):
            compiled(refused, fullgraph=True)(X)
"""
SHUFFLE = """
import random

def pytest_collection_modifyitems(items):
    random.Random(7).shuffle(items)
"""
NOISY = ("shared_1", "shared_2", "function_fixture", "thread", "case_break")
CAUSES = {
    **{f"test_{name}": "side-effect" for name in NOISY},
    "test_fallback": "side-effect",
    "test_warm_1": "data-dependent",
    "test_warm_2": "data-dependent",
    "test_trailing": "other-break",
    "test_xfail_does_not_apply": "other-break",
    "test_skipped_frame_again": "other-break",
    "test_limit_again": "recompile",
    "test_sizes[a]": "recompile",
    "test_sizes[b]": "recompile",
    "test_skipped_frame": "other-break",
    "test_traced_exception": "other-break",
    "test_late_fixture[a]": "recompile",
    "test_late_fixture[b]": "recompile",
    "test_limit": "recompile",
}


@pytest.mark.parametrize("order", ["written", "shuffled", "xdist"])
@pytest.mark.slow
def test_the_verdicts_do_not_depend_on_the_order(pytester, suite, order):
    if order == "shuffled":
        pytester.makeconftest(SHUFFLE)
    run = suite(SUITE, "--compilecheck", "-o", "xfail_strict=true", *(["-n", "2"] if order == "xdist" else []))
    assert {test: message.split("\n")[0] for test, message in run.failures.items()} == {
        **{test: f"Failed: compilecheck: {rule}" for test, rule in CAUSES.items()},
        "test_own_failure": "assert 1 == 2",
        "test_xpass": "[XPASS(strict)] ",
        "test_case_own_failure": "AssertionError: 1 != 2",
    }
    assert run.summary.count("error[side-effect]") == 2
    assert "torch.__trace" not in run.text
    most_widespread = run.report["results"][0]["findings"][0]
    assert most_widespread["location"]["file"] == "kernels.py"
    affected = {test.rpartition("::test_")[2] for test in most_widespread["tests"]}
    assert affected == {*NOISY, "own_failure", "case_own_failure", "skips_itself"}
    assert all(f"test: {test}\n" in run.summary for test in most_widespread["tests"])


MARKED = """
import pytest
import torch
from kernels import *

X = torch.ones(3)

def test_unmarked(): compiled(noisy)(X)

@pytest.mark.compilecheck
def test_marked(): compiled(noisy)(X)

@pytest.mark.compilecheck
def test_idle(): pass

@pytest.mark.compilecheck(allow=["side-effect"])
class TestAllowed:
    def test_allowed(self): compiled(noisy)(X)
    def test_another_rule(self): compiled(looped)(X)

    @pytest.mark.compilecheck(allow="data-dependent")
    def test_allowances_add_up(self): compiled(looped)(compiled(noisy)(X))

@pytest.mark.parametrize("most", [pytest.param(n, marks=pytest.mark.compilecheck(max_recompiles=n)) for n in (1, 2)])
def test_two_recompiles(most):
    fn = compiled(tagged)
    for tag in ("a", "bb", "ccc"):
        fn(X, tag)

@pytest.mark.compilecheck(allow=["side-efect"])
def test_wrong_rule(): pass

@pytest.mark.compilecheck(max_recompile=1)
def test_wrong_keyword(): pass

def test_fixture_passes(assert_compiles):
    assert assert_compiles(clean, (X,), backends=["eager"]).passed

def test_fixture_fails(assert_compiles, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    assert_compiles(locked, (X,), backends=["eager"])

@pytest.mark.compilecheck(allow=["lock"])
def test_fixture_allowed(assert_compiles):
    assert_compiles(locked, (X,), backends=["eager"])

@pytest.mark.compilecheck
def test_fixture_expected(assert_compiles):
    with pytest.raises(AssertionError, match="other-break"):
        assert_compiles(trailing, (X,), backends=["eager"])
"""


@pytest.mark.parametrize("arguments", [(), ("-n", "2")])
def test_markers_and_the_fixture_need_no_flag(suite, arguments):
    run = suite(MARKED, "--strict-markers", *arguments)
    expected = {
        "test_marked": "side-effect",
        "test_another_rule": "data-dependent",
        "test_two_recompiles[1]": "max_recompiles is 1, and there were 2",
        "test_wrong_rule": "Did you mean `side-effect`?",
        "test_wrong_keyword": "Did you mean `max_recompiles`?",
        "test_fixture_fails": "error[lock]",
    }
    assert run.failures.keys() == expected.keys()
    assert all(words in run.failures[test] for test, words in expected.items())
    assert "test_it.py::test_idle: it is marked, but compiled nothing" in run.summary
    assert "--> kernels.py:27\n" in run.summary
    assert "test_fixture_expected" not in run.summary


def test_the_fixture_alone_wakes_the_plugin(suite):
    suite = functools.partial(suite, cold=True)
    run = suite("""
        import torch, kernels
        def test_it(assert_compiles): assert_compiles(kernels.noisy, torch.ones(3), backends="eager")
    """)
    assert "error[side-effect]" in run.failures["test_it"]
    assert "test_it.py::test_it" in run.summary


def test_the_ini_option_checks_tests_that_import_torch_late(pytester, suite):
    suite = functools.partial(suite, cold=True)
    pytester.makeini("[pytest]\ncompilecheck = true\nfilterwarnings = error::pytest.PytestWarning")
    run = suite("""
        def test_it():
            import torch, kernels
            kernels.compiled(kernels.noisy)(torch.ones(3))
    """)
    assert "side-effect" in run.failures["test_it"]


@pytest.mark.parametrize(("arguments", "most"), [((), 2), (("--compilecheck",), 1000)])
def test_no_torch_is_imported_for_tests_that_have_none(suite, arguments, most):
    suite = functools.partial(suite, cold=True)
    source = f"""
        import sys
        def test_it():
            assert "torch" not in sys.modules
            assert len([name for name in sys.modules if name.startswith("compilecheck")]) <= {most}
    """
    run = suite(source, *arguments)
    assert (run.status, run.tests) == (0, ["test_it"])
    assert ("compiled nothing" in run.summary) == bool(arguments)


def test_a_marker_on_the_module_covers_its_tests(suite):
    run = suite("""
        import pytest, torch
        from kernels import *
        pytestmark = pytest.mark.compilecheck(allow=["side-effect"])
        def test_allowed(): compiled(noisy)(torch.ones(3))
        def test_looped(): compiled(looped)(torch.ones(3))
    """)
    assert list(run.failures) == ["test_looped"]


def test_the_fixture_may_be_the_first_to_load_dynamo(suite):
    suite = functools.partial(suite, cold=True)
    source = """
        import torch
        def test_fixture(assert_compiles): assert_compiles(lambda x: x.sin(), torch.ones(3), backends="eager")
        def test_plain(): torch.compile(lambda x: x.nonzero().sum(), backend="eager")(torch.ones(3))
    """
    run = suite(source, "--compilecheck")
    assert list(run.failures) == ["test_plain"]
    assert "unless `capture_dynamic_output_shape_ops`" in " ".join(run.failures["test_plain"].split())
