import contextlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from compilecheck.model.errors import UsageError
from compilecheck.model.request import format_size, parse_size
from compilecheck.model.specs import DTYPES, DtypeSpec, Spec, TensorSpec, parse_spec, parse_specs

quick = settings(derandomize=True, database=None, deadline=None, max_examples=200)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("f32[4,8]", TensorSpec("float32", (4, 8))),
        (" torch.BFloat16[ 2, 3, ] @CUDA:1 :grad\r", TensorSpec("bfloat16", (2, 3), "cuda:1", True)),
        ("f32[]", TensorSpec("float32", ())),
        ("long[16]:0..100", TensorSpec("int64", (16,), values=(0, 100))),
        ("i64[16]@cuda:0..100", TensorSpec("int64", (16,), "cuda", values=(0, 100))),
        ("f16[1]:requires_grad@cpu", TensorSpec("float16", (1,), "cpu", True)),
        ("torch.half", DtypeSpec("float16")),
        ("1e-5", 1e-5),
        ("[1, (2, None)]", [1, (2, None)]),
        ("'a=f32[4]'", "a=f32[4]"),
    ],
)
def test_spellings(text, expected):
    assert parse_spec(text) == Spec(None, expected)
    assert parse_spec(f"name={text}") == Spec("name", expected)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("flaot32[4]", "Did you mean `float32`"),
        ("f32(4,8)", r"Did you mean `f32\[4,8\]`"),
        ("f32[4x8]", "not a size"),
        ("f32[-1]", "not a size"),
        ("f32[4]@cdua", "Did you mean `cuda`"),
        ("f32[4]:gard", "Did you mean `grad`"),
        ("i64[4]:grad", "cannot require gradients"),
        ("i64[4]:5..5", "empty"),
        ("true", "Did you mean `True`"),
        ("mean", "needs quotes"),
        ("f32[1000000,1000000]", "elements"),
        ("1" * 20_000, "characters"),
        ("__import__('os')", "neither a tensor nor a Python literal"),
    ],
    ids=lambda value: value[:20],
)
def test_slips(text, message):
    with pytest.raises(UsageError, match=message):
        parse_spec(text)


def test_a_keyword_given_twice():
    with pytest.raises(UsageError, match="twice"):
        parse_specs(["a=1", "a=2"])


@quick
@given(
    dtype=st.sampled_from(sorted(set(DTYPES.values()))),
    shape=st.lists(st.integers(0, 99), max_size=5),
    device=st.sampled_from([None, "cpu", "cuda", "cuda:3"]),
    grad=st.booleans(),
    values=st.none() | st.tuples(st.integers(-9, 3), st.integers(4, 99)),
)
def test_a_spec_reads_back_as_it_prints(dtype, shape, device, grad, values):
    spec = TensorSpec(dtype, tuple(shape), device, grad and "float" in dtype, values)
    assert parse_spec(str(spec)).value == spec


@quick
@given(st.lists(st.sampled_from(["f32", "[", "]", ",", "4", "@", "cuda", ":", "..", "=", "'", "\0", "²", "{", "-"])))
def test_any_text_is_read_or_refused(pieces):
    with contextlib.suppress(UsageError):
        assert isinstance(parse_spec("".join(pieces)), Spec)


@pytest.mark.parametrize(("text", "size"), [("2G", 2**31), ("512mb", 2**29), ("1.5 GiB", 3 * 2**29)])
def test_sizes(text, size):
    assert parse_size(text) == parse_size(format_size(size)) == size


@pytest.mark.parametrize("text", ["2", "0G", "-1G", "lots", ""])
def test_wrong_sizes(text):
    with pytest.raises(UsageError, match="like `512M`"):
        parse_size(text)
