"""What a finding says: its boundary, its library and its notes."""

import textwrap

import pytest
import torch

from compilecheck import check

PRELUDE = """\
import ctypes, functools, subprocess, threading
import torch
import native
libc = ctypes.CDLL(None)
"""


@pytest.fixture
def findings(load, extension_folder, monkeypatch):
    monkeypatch.syspath_prepend(extension_folder)

    def findings(source):
        module = load(PRELUDE + textwrap.dedent(source))
        report = check(module.fn, (torch.randn(4, 4),), backends="eager")
        assert report.result.problem is None, report.to_text(verbose=True)
        return report.findings

    return findings


@pytest.fixture
def install(tmp_path_factory, monkeypatch):
    """Put a module where a third-party package would be."""
    folder = tmp_path_factory.mktemp("site")
    (folder / "anything-1.0.dist-info").mkdir()
    monkeypatch.syspath_prepend(folder)
    return lambda name, source: (folder / f"{name}.py").write_text(textwrap.dedent(source))


def boundaries(findings):
    return {f.boundary and (f.boundary.action.value, f.boundary.function) for f in findings}


def test_a_launch_and_its_helpers_are_wrapped_together(findings):
    found = findings("""
        def address(tensor):
            return ctypes.c_void_p(tensor.data_ptr())
        def copy(x):
            out = torch.empty_like(x)
            source, target = address(x), address(out)
            libc.memcpy(target, source, x.nbytes)
            return out
        def fn(x):
            return copy(x + 1).relu()
    """)
    assert len(found) == 2
    assert boundaries(found) == {("wrap", "copy")}
    assert "@copy.register_fake" in found[0].remedy
    assert [place.function for place in found[0].call_path] == ["fn", "copy", "address"]


def test_the_target_itself_is_never_the_thing_to_wrap(findings):
    assert boundaries(findings("def fn(x): return native.negate_(x + 1).relu()")) == {("wrap-part", "fn")}


def test_a_question_to_native_code_is_hoisted_not_wrapped(findings):
    (found,) = findings("""
        def tile():
            return native.tile()
        def fn(x):
            return x.reshape(-1, tile())
    """)
    assert boundaries([found]) == {("hoist", "tile")}


def test_a_question_through_ctypes_is_no_launch(findings):
    assert boundaries(findings("def fn(x): return x * libc.abs(-2)")) == {("hoist-part", "fn")}


@pytest.mark.parametrize(
    ("use", "advice"),
    [
        ("x = x * tile(len(x))", "Call `tile` beforehand, for each argument"),
        ("mark()", "`mark` runs for its effect"),
        ("with Guard():\n                x = torch.relu(x)", "`Guard.__enter__` runs for its effect"),
    ],
)
def test_advice_to_hoist_fits_the_function(findings, use, advice):
    (found,) = findings(f"""
        def tile(rows):
            return native.tile() + rows
        def mark():
            subprocess.run(["true"])
        class Guard:
            def __enter__(self):
                subprocess.run(["true"])
            def __exit__(self, *error):
                pass
        def fn(x):
            {use}
            return x
    """)
    assert found.remedy.startswith(advice)


def test_advice_to_wrap_mentions_the_backward_when_one_is_needed(findings):
    (found,) = findings("""
        WEIGHT = torch.ones(4, requires_grad=True)
        def negate(x):
            return native.negate_(x.clone())
        def fn(x):
            return negate(x * WEIGHT)
    """)
    assert "register_autograd" in found.remedy


def test_set_up_is_hoisted_at_its_widest_and_the_cache_is_explained(findings):
    (found,) = findings("""
        @functools.cache
        def probe():
            return subprocess.check_output(["uname"])
        def width():
            return 2 if probe() else 4
        def fn(x):
            return x.reshape(-1, width())
    """)
    assert boundaries([found]) == {("hoist", "width")}
    assert found.message == "`subprocess.check_output` starts a process"
    assert "Call `width` once" in found.remedy
    assert any("`lru_cache` on `probe` does not help" in note for note in found.notes)


def test_parsing_what_a_process_printed_is_no_second_alarm(findings):
    found = findings("""
        import hashlib, json, re
        def release():
            printed = subprocess.check_output(["echo", "gfx942"])
            text = printed.decode().strip()
            key = hashlib.sha1(json.dumps([text]).encode()).hexdigest()
            return int(re.search("[0-9]", text).group(0)) + len(key)
        def fn(x):
            return x * release() * len(subprocess.check_output(["uname"]).decode().split())
    """)
    assert {finding.rule for finding in found if finding.severity != "note"} == {"subprocess"}


def test_a_first_call_break_says_so(findings):
    (found,) = findings("""
        READY = []
        def fn(x):
            if not READY:
                subprocess.run(["true"])
                READY.append(True)
            return x + 1
    """)
    assert any("first call only" in note for note in found.notes)


def test_disable_is_explained_and_grouped_with_what_it_hides(findings):
    disable, hidden = findings("""
        @torch.compiler.disable
        def negate(x):
            return native.negate_(x.clone())
        def fn(x):
            return negate(x) + 1
    """)
    assert (disable.rule, hidden.rule) == ("compiler-disable", "native-call")
    assert boundaries([disable, hidden]) == {("wrap", "negate")}
    assert any("does not help" in note for note in hidden.notes)


def test_an_unknown_break_quotes_dynamo(findings):
    (found,) = findings("def fn(x): return x + torch._dynamo.graph_break().__class__.__name__.count('N')")
    assert found.rule == "other-break"
    assert "graph break" in found.notes[0].lower()
    assert "graph_break" in found.torch_error
    assert "dry_run.py" not in found.torch_error


def test_a_cascade_in_a_library_is_one_finding_per_cause_at_the_users_line(findings, install):
    steps = "\n".join(f"    libc.abs({index}); os.stat('.')" for index in range(60))
    install(
        "toy_dsl",
        "import ctypes, os, subprocess, threading\n"
        "libc, GUARD = ctypes.CDLL(None), threading.Lock()\n"
        f"def lower():\n{steps}\n"
        "def link():\n    subprocess.run(['true'])\n"
        "def emit(value):\n    return libc.abs(1)\n"
        "def launch(body, x):\n    lower()\n    body(x)\n    link()\n    with GUARD:\n        return None\n",
    )
    found = findings("""
        import toy_dsl
        def body(x):
            toy_dsl.emit(x)
        def fn(x):
            toy_dsl.launch(body, x := x + 1)
            return x
    """)
    assert sorted(finding.rule for finding in found) == ["ctypes", "file-io", "lock", "subprocess"]
    assert {(f.library, f.location.function) for f in found} == {("toy_dsl", "fn")}


def test_the_users_code_under_a_librarys_decorator_is_still_theirs(findings, install):
    install(
        "toy_decorators",
        """
        def traced(function):
            def wrapper(*args):
                return function(*args)
            return wrapper
        """,
    )
    (found,) = findings("""
        import toy_decorators
        @toy_decorators.traced
        def inner(x):
            print("a")
            return x
        def fn(x):
            return inner(x + 1)
    """)
    assert (found.location.function, found.library) == ("inner", None)
