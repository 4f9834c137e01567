"""`fix --cost`."""

import libcst
import pytest

from compilecheck.fixing.codegen.source import each_in
from compilecheck.fixing.draft import Draft
from compilecheck.fixing.strategies.registrations import switched

CHAIN = """
from torch.library import custom_op

@custom_op("ops::negate", mutates_args=())
def negate(x: torch.Tensor) -> torch.Tensor:
    return -x

negate.register_fake(lambda x: torch.empty_like(x))

def fn(x):
    for _ in range(10):
        x = negate(x)
    return x
"""


def test_the_wrapper_is_switched_and_proved(fix):
    fixed = fix(CHAIN, cost=True)
    assert '@compilecheck.custom_op("mended_' in fixed.code
    assert "torch.library" not in fixed.code
    assert [edit.rules for edit in fixed.result.fix.edits] == [("dispatch-overhead",)]
    assert "`bench` no longer finds" in fixed.report
    fixed.holds()


def test_plain_torch_has_no_faster_wrapper_to_offer(fix):
    fixed = fix(CHAIN, cost=True, plain=True)
    assert fixed.path.read_bytes() == fixed.before
    assert [finding.rule for finding in fixed.result.findings] == ["dispatch-overhead"]
    assert "the change is to need only torch" in fixed.report
    assert "Nothing to fix" not in fixed.report


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (
            "import torch\nop = torch.library.custom_op(f)\nx = torch.ones(1)\n",
            "import compilecheck\nimport torch\nop = OURS(f)\nx = torch.ones(1)\n",
        ),
        (
            "import a\nfrom torch.library import Library, custom_op as c\n\nc(f)\n",
            "import a\nimport compilecheck\nfrom torch.library import Library\n\nOURS(f)\n",
        ),
        (
            "import a\nfrom torch import library\n\nlibrary.custom_op(f)\nlibrary.b\n",
            "import a\nimport compilecheck\nfrom torch import library\n\nOURS(f)\nlibrary.b\n",
        ),
        (
            "import a\r\nfrom torch.library import custom_op  # why\r\n\r\ncustom_op(f)\r\n",
            "import a\r\nimport compilecheck\r\nfrom torch.library import custom_op  # why\r\n\r\nOURS(f)\r\n",
        ),
    ],
)
def test_an_import_goes_only_when_nothing_needs_it(tmp_path, before, after):
    path = tmp_path / "m.py"
    path.write_bytes(before.encode())
    source = (draft := Draft()).source(str(path))
    result = switched(draft, source, each_in(source.module, libcst.Call)[:1]).content(str(path)).decode()
    assert result.replace("compilecheck.custom_op", "OURS").replace("\n\n\n", "\n") == after
