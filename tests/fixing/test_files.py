import codecs
import os
import subprocess

import pytest

from compilecheck.fixing import draft as drafts
from compilecheck.fixing.codegen.patch import Patch
from compilecheck.fixing.codegen.source import LARGEST_FILE, Source
from compilecheck.fixing.draft import Draft
from compilecheck.fixing.reasons import Declined
from compilecheck.model.errors import UsageError

SOURCE = """\
# -*- coding: {coding} -*-
'''Größe'''
import vendor
from torch import randn


# About fn: naïve
def fn(x):
    größe = x.sin()   # odd  spacing
    return vendor.scaled(größe, (
        3.0
    )) + 1

def example_inputs(): return (randn(4, 8),)"""


@pytest.mark.parametrize(
    ("coding", "mark", "line_end", "indent"),
    [("utf-8", codecs.BOM_UTF8, "\r\n", "\t"), ("latin-1", b"", "\n", "  ")],
    ids=["BOM, CRLF and tabs", "Latin-1 and two spaces"],
)
def test_the_form_of_a_file_is_kept(fix, tmp_path, coding, mark, line_end, indent):
    text = SOURCE.format(coding=coding).replace("    ", indent).replace("\n", line_end)
    real = tmp_path / f"real_{len(indent)}.py"
    real.write_bytes(mark + text.encode(coding))
    real.chmod(0o750)
    (link := tmp_path / f"link_{len(indent)}.py").symlink_to(real)
    assert fix(link).result.fix.complete
    content = real.read_bytes()
    assert (link.is_symlink(), real.stat().st_mode & 0o777, content.startswith(mark)) == (True, 0o750, True)
    lines = content.removeprefix(mark).decode(coding).split(line_end)
    assert not any("\n" in line or "\r" in line for line in lines)
    assert f"{indent}return groe.new_empty(groe.shape)" in lines
    assert lines[lines.index("def fn(x):") - 1 :][:3] == text.split(line_end)[6:9]
    assert (lines[0], lines[-1]) == (text.split(line_end)[0], text.split(line_end)[-1])


def test_the_report_is_a_patch_for_several_files_and_nothing_is_written(fix, tmp_path):
    (tmp_path / "parts").mkdir()
    (tmp_path / "parts/__init__.py").write_text("")
    helper = tmp_path / "parts/kernels.py"
    helper.write_bytes(before := b"import vendor\r\n \r\ndef double(x):\r\n\treturn vendor.scaled(x)\r\n")
    source = "from parts.kernels import double\n\ndef fn(x):\n    print(1)\n    return double(x) + 1\n"
    fixed = fix(source, write=False)
    made = fixed.result.fix
    assert (fixed.result.outcome.value, made.written, made.complete) == ("findings", False, True)
    assert made.files == (fixed.path.name, "parts/kernels.py")
    assert all(finding.fixable for finding in fixed.result.findings)
    assert (fixed.path.read_bytes(), helper.read_bytes()) == (fixed.before, before)
    subprocess.run(["git", "apply", "--whitespace=nowarn"], input=fixed.report.encode(), cwd=tmp_path, check=True)
    assert b'"parts_kernels::scaled"' in helper.read_bytes()
    assert fix(fixed.path).result.outcome.value == "pass"


def test_an_ignored_line_is_left_alone_when_lines_move(fix):
    fixed = fix("\ndef fn(x):\n    print(1)  # compilecheck: ignore[side-effect]\n    return vendor.scaled(x)\n")
    assert "custom_op" in fixed.code
    assert "\n    print(1)  # compilecheck" in fixed.code
    assert fixed.result.outcome.value == "pass"


@pytest.fixture
def draft(tmp_path):
    paths = [tmp_path / name for name in ("a.py", "b.py")]
    for path in paths:
        path.write_bytes(b"old")
    return Draft({str(path): b"old" for path in paths}, {str(path): b"new" for path in paths})


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_nothing_is_written_if_a_file_has_changed(draft, tmp_path):
    (tmp_path / "b.py").write_bytes(b"the user's")
    with pytest.raises(UsageError, match=r"b\.py` changed while"):
        draft.write()
    assert contents(tmp_path) == {"a.py": b"old", "b.py": b"the user's"}


@pytest.mark.parametrize("error", [UsageError("disk full"), KeyboardInterrupt()])
def test_a_failed_write_undoes_the_earlier_ones(draft, tmp_path, monkeypatch, error):
    def write(path, content, real=drafts.write_atomically):
        if path.name == "b.py":
            raise error
        real(path, content)

    monkeypatch.setattr(drafts, "write_atomically", write)
    with pytest.raises(type(error)):
        draft.write()
    assert contents(tmp_path) == {"a.py": b"old", "b.py": b"old"}


@pytest.mark.skipif(os.geteuid() == 0, reason="root may write anything")
def test_a_read_only_file_is_not_replaced(draft, tmp_path):
    (tmp_path / "b.py").chmod(0o444)
    with pytest.raises(UsageError, match="read-only"):
        draft.write()
    assert contents(tmp_path) == {"a.py": b"old", "b.py": b"old"}


def test_a_huge_file_is_refused():
    with pytest.raises(Declined, match="limit of 1MB"):
        Source("m.py", b"#" * (LARGEST_FILE + 1))


@pytest.mark.parametrize(
    ("head", "module", "expected"),
    [
        ("", "torch", "import torch\n"),
        ('"""Doc."""\n', "torch", '"""Doc."""\n\nimport torch\n'),
        ("from __future__ import annotations\n", "types", "from __future__ import annotations\n\nimport types\n"),
        ("import os\n\nimport torch\n", "compilecheck", "import os\n\nimport compilecheck\nimport torch\n"),
        ("import torch\n", "types", "import types\n\nimport torch\n"),
        ("import torch.nn as nn\n", "torch", "import torch\nimport torch.nn as nn\n"),
        ("import torch.nn\n", "torch", "import torch.nn\n"),
    ],
)
def test_an_import_goes_where_isort_would_put_it(head, module, expected):
    patch = Patch(source := Source("m.py", f"{head}def f(): pass\n".encode()))
    patch.need(module)
    patch.replace(source.module.body[-1], source.module.body[-1])
    assert patch.content().decode().partition("def")[0].rstrip() == expected.rstrip()


def test_a_name_that_the_file_uses_for_something_else_is_not_imported():
    patch = Patch(source := Source("m.py", b"types = [1]\ndef f(): pass\n"))
    patch.need("types")
    patch.replace(source.module.body[-1], source.module.body[-1])
    with pytest.raises(Declined, match="means something else"):
        patch.content()


def test_mixed_line_ends_and_spacing_stay_where_nothing_changes():
    content = b"import torch\r\nA = 1\n\r\ndef f(): pass\n"
    patch = Patch(source := Source("m.py", content))
    patch.need("compilecheck")
    patch.replace(source.module.body[-1], source.module.body[-1])
    assert patch.content() == b"import compilecheck\r\n" + content
