"""Every form of target and every source of inputs, through the real command."""

import codecs
import shlex

import pytest
import torch

from ..support import trace

EAGER = ("--backend", "eager")
FORMS = """
    import torch
    from .helpers import GAIN
    def fn(x):
        return x * GAIN
    class Model(torch.nn.Module):
        def __init__(self, width):
            super().__init__()
            self.layer = torch.nn.Linear(width, 2)
        def forward(self, x):
            return self.layer(x)
        def encode(self, x):
            return self.layer(x).relu()
        @staticmethod
        def static(x):
            return x + 1
        @classmethod
        def shared(cls, x):
            return x + 2
    class Double(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 2)
        backward = staticmethod(lambda ctx, grad: grad * 2)
    @torch.library.custom_op("forms::op", mutates_args=())
    def op(x: torch.Tensor) -> torch.Tensor:
        return x + 1
    op.register_fake(lambda x: x + 1)
    model = Model(5)
    compiled = torch.compile(Model(5))
    def get_init_inputs():
        return [5]
    def get_inputs():
        return [torch.randn(3, 5)]
"""
PLAIN = "import torch\ndef fn(x):\n    return x + 1\n"


def test_every_form_of_target(write):
    write("pkg/__init__.py", "")
    write("pkg/helpers.py", "GAIN = 2")
    write("pkg/forms.py", FORMS)
    write("space/inner/helpers.py", "GAIN = 2")
    write("space/inner/forms.py", FORMS)
    write("odd folder/neighbour.py", "")
    write("odd folder/my-kernel.v2.py", "import neighbour\n" + PLAIN)
    write("scripts/token.py", PLAIN)
    names = [
        "fn",
        "Model",
        "Model.encode",
        "Model.static",
        "Model.shared",
        "Double",
        "op",
        "model",
        "model.encode",
        "compiled",
    ]
    targets = [f"pkg.forms:{name}" for name in names]
    targets += [
        "pkg/forms.py:fn",
        "space/inner/forms.py:fn",
        "odd folder/my-kernel.v2.py:fn",
        "scripts/token.py:fn",
    ]
    results = trace(*targets, "torch.nn:ReLU", "torch:sin", *EAGER, "-i", "f32[3,5]")
    assert {
        target: result["problem"] or result["findings"]
        for target, result in results.items()
        if result["outcome"] != "pass"
    } == {}
    assert results["pkg.forms:Model"]["backends"]["eager"]["backward"]


def test_the_order_of_input_sources_in_a_module(write):
    sources = {
        "example_calls": "[(torch.ones(1),), (torch.ones(1),)]",
        "example_inputs": "(torch.ones(2),)",
        "get_inputs": "[torch.ones(3)]",
    }
    definitions = [f"def {name}(): return {value}\n" for name, value in sources.items()]
    for skipped in range(4):
        write(f"m{skipped}.py", PLAIN + "".join(definitions[skipped:]))
    results = trace(*(f"m{index}:fn" for index in range(4)), *EAGER)
    assert [(r["inputs"]["arguments"], r["inputs"]["calls"], r["inputs"]["guessed"]) for r in results.values()] == [
        (["f32[1]"], 2, False),
        (["f32[2]"], 1, False),
        (["f32[3]"], 1, False),
        (["f32[8,8]"], 1, True),
    ]


def test_specs_reach_the_target(write):
    write(
        "m.py",
        """
        import torch
        def fn(x, ids, sizes, *, dtype, eps):
            assert x.requires_grad and x.dtype == torch.bfloat16 and sizes == [1, 2]
            return torch.ones(20)[ids - 100].to(dtype) * eps + x.sum()
        def example_inputs():
            raise AssertionError("-i comes first")
        """,
    )
    specs = ["bf16[2,3]:grad", "i64[9]:100..120", "[1, 2]", "dtype=torch.float64", "eps=1e-5"]
    (result,) = trace("m:fn", *EAGER, *(part for spec in specs for part in ("-i", spec))).values()
    assert result["outcome"] == "pass"


@pytest.mark.parametrize("source", ["data:make", "data.py:make", "saved.pt"])
def test_inputs_from_elsewhere(write, source):
    write("m.py", PLAIN)
    write("data.py", "import torch\ndef make(): return {'x': torch.ones(7)}")
    torch.save({"x": torch.ones(7)}, "saved.pt")
    (result,) = trace("m:fn", *EAGER, "--inputs", source).values()
    assert (result["outcome"], result["inputs"]["arguments"]) == ("pass", ["x=f32[7]"])


class Arbitrary:
    def __reduce__(self):
        return open, ("unpickled", "w")


def test_a_saved_file_cannot_run_code(write, tmp_path):
    write("m.py", PLAIN)
    torch.save([Arbitrary()], "saved.pt")
    (result,) = trace("m:fn", "--inputs", "saved.pt").values()
    assert "weights_only=True" in result["problem"]["message"]
    assert not (tmp_path / "unpickled").exists()


def test_guesses(write):
    write(
        "m.py",
        """
        import torch
        def annotated(x: "torch.Tensor", ids, scale: float, dim, *, causal: bool, unused=None):
            return (x[ids] * scale).softmax(dim)
        images = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3))
        def picky(x):
            return x.reshape(3, 5)
        """,
    )
    annotated, images, picky = trace("m:annotated", "m:images", "m:picky", *EAGER).values()
    assert annotated["inputs"]["arguments"] == ["f32[8,8]", "i64[8]", "1.0", "-1", "causal=False"]
    assert images["inputs"]["arguments"] == ["f32[2,3,32,32]"]
    assert (annotated["outcome"], images["outcome"], picky["outcome"]) == ("pass", "pass", "target-error")
    assert picky["problem"]["message"].startswith("the guessed inputs do not suit the target")
    assert f"-i {shlex.quote('f32[8,8]')}" in picky["problem"]["remedy"]


def test_slips_get_the_nearest_spelling(write):
    write("kernels.py", "def softmax(x): return x\nWIDTH = 3\nclass Needy:\n    def __init__(self, width): pass")
    write("forgetful.py", PLAIN + "def example_inputs(): torch.ones(1)")
    write("unfit.py", PLAIN + "def example_inputs(): return torch.ones(1), 2")
    write("syntax.py", "x = 1\ndef fn(:\n")
    expected = {
        "kernels:sofmax": "Did you mean `softmax`?",
        "kernls:softmax": "Did you mean `kernels`?",
        "kernls.py:softmax": "Did you mean `kernels.py`?",
        "kernels.softmax": "Did you mean `kernels:softmax`?",
        "kernels.py": "Choose from Needy, softmax.",
        "kernels:WIDTH": "cannot be called",
        "kernels:Needy": "Define get_init_inputs()",
        "forgetful:fn": "is `return` missing?",
        "unfit:fn": "do not fit `fn(x)`",
        "syntax.py:fn": "SyntaxError",
    }
    results = trace(*expected)
    for target, message in expected.items():
        assert results[target]["outcome"] == "target-error"
        assert message in results[target]["problem"]["message"]
    assert results["syntax.py:fn"]["problem"]["location"]["line"] == 2


def test_files_as_people_save_them_give_the_same_findings(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = 'import os\ndef fn(x):\n\tprint("é")\n\ty = "é" and os.stat(".")\n\treturn x + 1\n'
    files = {
        "clean.py": text.encode(),
        "crlf.py": text.replace("\n", "\r\n").encode(),
        "bom.py": codecs.BOM_UTF8 + text.encode(),
        "latin.py": text.replace("import os", "# coding: latin-1").encode("latin-1") + b"import os\n",
        "utf16.py": text.encode("utf-16"),
        "UPPER.PY": text.encode(),
        "größe.py": text.encode().rstrip(),
    }
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    results = trace(*(f"{name}:fn" for name in files), *EAGER)
    assert "Save it as UTF-8" in results.pop("utf16.py:fn")["problem"]["message"]
    places = {
        target: [(f["rule"], *(f["location"][key] for key in ("line", "column", "source"))) for f in result["findings"]]
        for target, result in results.items()
    }
    assert [place[:2] for place in places["clean.py:fn"]] == [("side-effect", 3), ("file-io", 4)]
    assert places == dict.fromkeys(places, places["clean.py:fn"])
