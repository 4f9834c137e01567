import json
import os
import shutil
from pathlib import Path

import pytest

from compilecheck.rules.catalog import RULES
from compilecheck.rules.rule import Family

from ... import warm
from ...support import needs, run, run_here, trace
from . import kernels

FAULTY = [name for name in vars(kernels) if "_" in name and name.partition("__")[0].replace("_", "-") in RULES]


def audit_findings(result):
    return [found for found in result["findings"] if RULES[found["rule"]].family is Family.CORRECTNESS]


@pytest.mark.parametrize("name", ["sound", *FAULTY])
def test_each_kernel_gets_its_finding_and_a_script_that_shows_it(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(kernels.__file__, "kernels.py")
    (result,) = trace(f"kernels.py:{name}", "--backend", "eager", "--repro", "repro").values()
    found = [found for found in audit_findings(result) if found["rule"] != "dangling-pointer"]
    assert [finding["rule"] for finding in found] == [name.partition("__")[0].replace("_", "-")] * (name != "sound")
    for finding in found:
        assert not finding["fixable"]
        assert "AssertionError" in warm.python(finding["repro"]).stderr
    if name == "sound":
        assert set(result["probes"]) == {"Cube.forward", "Cube.backward", "cube", "copy_rows", "StraightThrough"}


@pytest.mark.parametrize(
    ("name", "kernel"),
    [("in_place_for_one_layout", "_doubled_in_place_if_transposed"), ("as_triton_launches_on_a_gpu",) * 2],
)
def test_habits_of_real_libraries_raise_no_alarm(name, kernel):
    (result,) = trace(f"{kernels.__file__}:{name}", "--backend", "eager").values()
    assert (audit_findings(result), list(result["probes"])) == ([], [kernel])


def test_an_input_that_only_the_uncompiled_backward_overwrites_is_no_wrong_result(write):
    source = """
        import torch

        class Square(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                ctx.save_for_backward(x)
                return x * x

            @staticmethod
            def backward(ctx, grad):
                return ctx.saved_tensors[0].data.mul_(2 * grad)

        def fn(x):
            return x * x if torch.compiler.is_compiling() else Square.apply(x)
    """
    write("m.py", source)
    (result,) = trace("m.py:fn", "-i", "f32[4,8]:grad", "--backend", "aot_eager", "--quick").values()
    assert (result["outcome"], result["findings"]) == ("pass", [])


def test_a_variation_does_not_run_every_layer(write):
    source = """
        import torch

        def kernel(x):
            return torch.from_numpy(x.numpy() + 1)

        def fn(x):
            for layer in range(100):
                x = kernel(x)
            if not torch.compiler.is_dynamo_compiling():
                print(*x.shape, file=open(__file__ + ".shapes", "a"))
            return x
    """
    write("m.py", source)
    (result,) = trace("m.py:fn", "-i", "f32[4,8]", "--backend", "eager").values()
    assert "variations" in result["probes"]["kernel"]["reason"]
    assert set(Path("m.py.shapes").read_text().splitlines()) == {"4 8"}


def compared(write, source, *options):
    write("m.py", source)
    (result,) = trace("m.py:fn", "--backend", "eager", "--reference", "m.py:reference", *options).values()
    return result


def test_a_reference_shows_the_smallest_failing_input(write):
    source = """
        def fn(x):
            return x[:, :64].sum(-1)

        def reference(x):
            return x.sum(-1)
    """
    (finding,) = compared(write, source, "-i", "f32[8,32]:grad", "--repro", "repro")["findings"]
    assert (finding["rule"], "`x=f32[1,65]:grad`" in finding["evidence"][1]) == ("reference-mismatch", True)
    assert "AssertionError" in warm.python(finding["repro"]).stderr


def test_the_examples_of_the_rule_for_a_reference(write):
    results = [
        compared(write, source) for source in (RULES["reference-mismatch"].bad, RULES["reference-mismatch"].good)
    ]
    assert [[found["rule"] for found in result["findings"]] for result in results] == [["reference-mismatch"], []]
    assert results[1]["probes"]["m.py:reference"]["status"] == "pass"


def test_rounding_and_ties_are_no_mismatch(write):
    source = """
        def fn(x):
            return x.max(-1).values + x.float().flip(-1).sum(-1).to(x.dtype), x.flip(-1).argmax(-1)

        def reference(x):
            return x.amax(-1) + x.cumsum(-1)[..., -1], x.shape[-1] - 1 - x.argmax(-1)
    """
    assert compared(write, source, "-i", "f32[8,32]:grad")["findings"] == []


@pytest.mark.parametrize(
    ("reference", "complaint"),
    [("lambda x, y: x", "does not take the target's arguments"), ("lambda x: x[99]", "raises on the example inputs")],
)
def test_a_reference_that_cannot_be_called_is_named(write, reference, complaint):
    result = compared(write, f"def fn(x):\n    return x\nreference = {reference}\n", "-i", "f32[2]")
    assert complaint in result["problem"]["message"]


def test_a_label_is_ignored_only_by_a_target_that_knows_of_it(write):
    source = """
        import torch

        @torch.library.custom_op("labels::pick", mutates_args=())
        def pick(table: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
            return table[labels.clamp_(min=0)]

        pick.register_fake(lambda table, labels: table.new_empty(labels.shape))

        def unaware(table, labels):
            return pick(table, labels)

        def aware(table, labels):
            return pick(table, labels) * (labels != -100)
    """
    write("m.py", source)
    results = trace("m.py:unaware", "m.py:aware", "--backend", "eager", "-i", "f32[5]", "-i", "i64[7]:2..4").values()
    assert [[found["rule"] for found in result["findings"]] for result in results] == [[], ["undeclared-mutation"]]


@pytest.mark.parametrize(
    ("body", "fake"),
    [("x.float().sum(-1)", "x.new_empty(len(x))"), ("x[:, ::256] * 1", "x.new_empty(len(x), 1)")],
    ids=["dtype", "size"],
)
def test_a_fake_that_is_wrong_only_far_from_the_example(write, body, fake):
    source = f"""
        import torch

        @torch.library.custom_op("far::op", mutates_args=())
        def fn(x: torch.Tensor) -> torch.Tensor:
            return ({body}).contiguous()

        fn.register_fake(lambda x: {fake})
    """
    write("m.py", source)
    assert "[fake-mismatch]" in run_here("trace", "m.py:fn", "--backend", "eager", "-i", "f32[4,8]").stdout


TRITON = """
    import torch
    import triton
    import triton.language as tl

    @triton.jit
    def rows_kernel(x, out, width, BLOCK: tl.constexpr, MASKS: tl.constexpr):
        start, at = tl.program_id(0).to(tl.int64) * width, tl.arange(0, BLOCK)
        if MASKS == 1:
            tl.store(out + start + at, tl.load(x + start + at, at < width))  # store
        elif MASKS == 2:
            total = tl.sum(tl.load(x + start + at))  # load
            tl.store(out + start + at, total, at < width)
        else:
            tl.store(out + start + at, tl.load(x + start + at, at < width), at < width)

    def rows(x, masks):
        x = x.contiguous()
        out = torch.empty_like(x)
        rows_kernel[(len(x),)](x, out, x.shape[1], triton.next_power_of_2(x.shape[1]), masks)
        return out

    store, load, sound = (lambda x: rows(x, 1)), (lambda x: rows(x, 2)), (lambda x: rows(x, 3))

    def example_inputs():
        return (torch.randn(4, 16, device="cuda" if torch.cuda.is_available() else "cpu"),)
"""


@pytest.mark.libraries
@needs("triton")
def test_triton_kernels_are_reported_at_their_own_line_with_or_without_a_gpu(write):
    write("m.py", TRITON), write("bad.py", RULES["index-overflow"].bad), write("good.py", RULES["index-overflow"].good)
    variables = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    targets = ("m.py:store", "m.py:load", "m.py:sound", "bad.py:fn", "good.py:fn")
    results = json.loads(run("trace", *targets, "--backend", "eager", "--format", "json", env=variables).stdout)[
        "results"
    ]
    found = [
        [(seen["rule"], seen["location"]["source"].split()[-1]) for seen in audit_findings(got)] for got in results
    ]
    assert found == [
        [("out-of-bounds-write", "store")],
        [("out-of-bounds-read", "load")],
        [],
        [("index-overflow", "row_stride))")],
        [],
    ]
    assert "f32[33554433,64]" in audit_findings(results[3])[0]["message"]


@pytest.mark.libraries
@needs("triton")
def test_the_remedy_for_a_generated_kernel_is_not_to_edit_it(write, tmp_path):
    write("site/maker-1.dist-info/METADATA", "Name: maker")
    write("site/maker.py", "import first\n\ndef call(x):\n    return first.fn(x)")
    write("generated/first.py", RULES["index-overflow"].bad)
    write("project/m.py", "import maker\nfrom first import example_inputs\n\ndef fn(x):\n    return maker.call(x)")
    variables = {**os.environ, "PYTHONPATH": os.pathsep.join(str(tmp_path / name) for name in ("site", "generated"))}
    done = run("trace", "m.py:fn", "--backend", "eager", "--format", "json", env=variables, cwd=tmp_path / "project")
    (finding,) = audit_findings(json.loads(done.stdout)["results"][0])
    assert (finding["location"]["file"], finding["library"]) == ("m.py", "maker")
    assert finding["remedy"].startswith("Split a tensor before it reaches f32[33554433,64].")
