import pytest

from compilecheck.model.errors import UsageError
from compilecheck.model.targets import Reference, parse_reference


@pytest.mark.parametrize(
    "text", ["ops/norm.py:Norm.forward", "./ops/norm.py::Norm.forward", "ops/norm.py:Norm.forward()"]
)
def test_a_file(write, tmp_path, text):
    path = write("ops/norm.py", "")
    assert parse_reference(text, str(tmp_path)) == Reference(str(path), "Norm.forward")


def test_a_module(tmp_path):
    assert parse_reference("ops.norm:fn", str(tmp_path)) == Reference("ops.norm", "fn")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("ops/nrom.py:fn", "Did you mean `ops/norm.py`"),
        ("Ops/Norm.PY:fn", "Did you mean `ops/norm.py`"),
        ("ops/norm:fn", "Did you mean `ops/norm.py`"),
        ("ops/:fn", "is a folder"),
        ("ops/norm.py:1st", "not a Python name"),
        ("my-module:fn", "not a target"),
        ("", "not a target"),
    ],
)
def test_slips(write, tmp_path, text, message):
    write("ops/norm.py", "")
    with pytest.raises(UsageError, match=message):
        parse_reference(text, str(tmp_path))
