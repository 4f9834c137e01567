import json
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from compilecheck.model.errors import UsageError
from compilecheck.settings.config import Config, Target, load_config

from ..support import run, run_here

SETTINGS = """[tool.compilecheck]
targets = ["a.py:f", { target = "b:g", input = ["f32[2]"] }]  # café
fail-on = "warning"
ignore = ["lock"]
baseline = "known.json"
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("spell", [str, lambda text: text.replace("\n", "\r\n").replace("fail-on", "Fail_On")])
def test_settings_are_found_above_and_read_however_they_were_saved(tmp_path, encoding, spell):
    (tmp_path / "pyproject.toml").write_bytes(spell(SETTINGS).encode(encoding))
    (inner := tmp_path / "inner").mkdir()
    (inner / "pyproject.toml").write_text("not [ours")
    targets = (Target("a.py:f"), Target("b:g", ("f32[2]",)))
    expected = Config(tmp_path, targets, fail_on="warning", ignore=("lock",), baseline=tmp_path / "known.json")
    assert load_config(inner) == expected
    (inner / ".git").mkdir()
    assert load_config(inner) == Config(inner)


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("target = []", "unknown key `target`. Did you mean `targets`?"),
        ('ignore = ["ctype"]', "in `ignore`: unknown rule `ctype`. Did you mean `ctypes`?"),
        ('timeout = "long"', "Expected `float`, got `str` - at `$.timeout`"),
        ("timeout = nan", "positive number"),
        ('targets = [{ input = "f32[2]" }]', "missing required field `target`"),
        ('targets = [{ target = "a:f", imput = [] }]', "Did you mean `input`?"),
        ("ignore = [", "not valid TOML"),
    ],
)
def test_a_mistake_is_named(write, line, complaint):
    write("pyproject.toml", f"[tool.compilecheck]\n{line}\n")
    done = run_here("trace")
    assert done.returncode == 2
    assert done.stderr.startswith("error: pyproject.toml: ")
    assert complaint in done.stderr


_KEYS = "targets backends device dynamic mode python timeout max-memory fail-on ignore baseline format output"
_VALUES = st.recursive(st.booleans() | st.integers() | st.text(max_size=8), lambda inner: st.lists(inner, max_size=2))


@settings(derandomize=True, deadline=None, max_examples=200)
@given(key=st.sampled_from(_KEYS.split()), value=_VALUES)
def test_any_value_is_read_or_refused(tmp_path_factory, key, value):
    folder = tmp_path_factory.getbasetemp() / "any-value"
    folder.mkdir(exist_ok=True)
    (folder / "pyproject.toml").write_text(f"[tool.compilecheck]\n{key} = {json.dumps(value)}")
    try:
        outcome = load_config(folder)
    except UsageError as error:
        outcome = str(error)
    assert isinstance(outcome, Config) or key in outcome or "TOML" in outcome


def test_a_bare_trace_checks_the_project_from_any_of_its_folders(write):
    write(
        "pyproject.toml",
        """
        [tool.compilecheck]
        targets = ["pkg/ops.py:excused", { target = "pkg.ops:noisy", input = ["f32[7]"] }]
        backends = ["eager"]
        format = "json"
        """,
    )
    write(
        "pkg/ops.py",
        """
        def excused(x):
            print(x.shape)  # compilecheck: ignore[side-effect]
            return x + 1
        def noisy(x):
            print(x.shape)
            return x + 1
        """,
    )
    excused, noisy = json.loads(run("trace", cwd=Path("pkg")).stdout)["results"]
    assert (excused["outcome"], excused["notes"]) == ("pass", ["1 finding is ignored by a comment."])
    assert (noisy["outcome"], noisy["inputs"]["arguments"]) == ("findings", ["f32[7]"])
    assert list(noisy["backends"]) == ["eager"]
