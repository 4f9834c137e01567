"""What the audit builds on, for arbitrary shapes, strides and values."""

import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from compilecheck.kernels.memory import ONES, Damage, Guarded, copy_into
from compilecheck.kernels.sizes import SizeChange, SizeEqualities, sizes_fixed_by_indices
from compilecheck.probes.audit.script_parts import with_strides
from compilecheck.probes.audit.slopes import Slopes
from compilecheck.probes.target.calls import Call
from compilecheck.probes.target.variations import LAYOUTS, with_new_values
from compilecheck.values import tensors
from compilecheck.values.spelling import source_of
from compilecheck.values.tensors import same_bytes
from compilecheck.values.walk import leaves

from ..probes.audit.kit import raw

SEEDED = settings(derandomize=True, deadline=None, database=None, max_examples=60)
SHAPES = st.lists(st.integers(1, 5), max_size=4)
DTYPES = st.sampled_from([torch.float32, torch.bfloat16, torch.float64, torch.int64, torch.bool, torch.complex64])


@st.composite
def views(draw, dtypes=DTYPES):
    shape = draw(SHAPES)
    strides = draw(st.lists(st.integers(0, 9), min_size=len(shape), max_size=len(shape)))
    values = torch.randn(400, generator=torch.Generator().manual_seed(draw(st.integers(0, 9)))) * 5
    return values.to(draw(dtypes)).as_strided(shape, strides, draw(st.integers(0, 200)))


@SEEDED
@given(views())
def test_a_guarded_copy_is_the_same_tensor_and_starts_undamaged(tensor):
    block = Guarded([tensor], ONES)
    copy = copy_into(block.views[0], tensor)
    assert same_bytes(copy, tensor)
    assert (copy.stride(), copy.data_ptr() % 64) == (tensor.stride(), tensor.data_ptr() % 64)
    assert block.damage() is None


@SEEDED
@given(st.integers(1, 50), st.integers(1, 1000), st.integers(1, 1000))
def test_damage_is_measured_in_elements(size, before, after):
    block = Guarded([torch.zeros(size)], ONES)
    raw(block.views[0], 1, -before)[0] = raw(block.views[0], 1, size + after - 1)[0] = 0
    assert block.damage() == Damage(before, after)


@SEEDED
@given(views(), st.sampled_from(list(LAYOUTS.values())))
def test_a_layout_keeps_the_values(tensor, lay_out):
    assert same_bytes(lay_out(tensor), tensor)


@SEEDED
@given(st.lists(st.floats(-1e6, 1e6, width=32, allow_subnormal=False), min_size=1, max_size=20))
def test_new_values_keep_sign_and_order_and_leave_indices(values):
    old, index = torch.tensor(sorted(values), dtype=torch.float64), torch.arange(3)
    new, same = with_new_values(Call((old, index))).args
    assert torch.equal(new.sign(), old.sign())
    assert (new.diff() >= 0).all()
    assert ((new.abs() < old.abs()) | (old == 0)).all()
    assert same is index


@SEEDED
@given(st.lists(st.integers(1, 9), min_size=2, max_size=6))
def test_lengths_and_offsets_fix_the_size_that_they_cover(lengths):
    rows, lengths = torch.zeros(sum(lengths), 100), torch.tensor(lengths)
    for indices in (lengths, torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])):
        assert {len(rows), len(indices)} <= sizes_fixed_by_indices([rows, indices])
        assert 100 not in sizes_fixed_by_indices([rows, indices])


def test_which_changes_of_size_strain_a_call():
    def size_change(before, after):
        first, second = ({str(at): torch.zeros(shape) for at, shape in enumerate(call)} for call in (before, after))
        return SizeEqualities(first).size_change(second)

    assert size_change([(4, 7), (7,)], [(5, 9), (9,)]) is SizeChange.NONE
    assert size_change([(4, 7), (7,)], [(4, 9), (7,)]) is SizeChange.BETWEEN
    assert size_change([(4, 7), (28,)], [(5, 7), (28,)]) is SizeChange.BETWEEN
    assert size_change([(8, 8)], [(8, 9)]) is SizeChange.WITHIN


FUNCTIONS = [
    torch.sin, torch.tanh, torch.relu, torch.abs, torch.exp, torch.log, torch.reciprocal, torch.mean,
    lambda x: x.softmax(-1), lambda x: x @ x.T, lambda x: x.cumsum(1), lambda x: x.sort().values,
    lambda x: torch.layer_norm(x, x.shape[1:]), lambda x: x.clamp(-1, 1), lambda x: (x * 50).sin(),
    lambda x: x.logsumexp(1), lambda x: x + 1000,
]  # fmt: skip


def wrong_samples(function, dtype, scale, seed, error):
    generator = torch.Generator().manual_seed(seed)
    x = (torch.randn(4, 8, generator=generator) * scale).to(dtype).requires_grad_()
    output = function(x)
    weight = torch.randn(output.shape, generator=generator).to(dtype).where(output.isfinite(), 0)
    (gradient,) = torch.autograd.grad(output, x, weight)
    return sum(one.is_wrong for one in Slopes(lambda x: [function(x)], x, [weight]).samples(gradient * error))


@settings(SEEDED, max_examples=150)
@given(
    st.sampled_from(FUNCTIONS),
    st.sampled_from([torch.float64, torch.float32, torch.float16, torch.bfloat16]),
    st.sampled_from([1e-3, 0.1, 1, 10, 1000]),
    st.integers(0, 99),
)
@example(torch.sin, torch.float16, 1000, 0)
def test_torchs_own_gradients_are_never_found_wrong(function, dtype, scale, seed):
    assert wrong_samples(function, dtype, scale, seed, error=1) < 2


@SEEDED
@given(st.sampled_from([*FUNCTIONS[:2], *FUNCTIONS[7:11]]), st.integers(0, 99))
def test_a_gradient_that_is_a_tenth_too_large_is(function, seed):
    assert wrong_samples(function, torch.float32, 1, seed, error=1.1) >= 2


def as_tf32(tensor):
    """Keeps the 10 bits of the mantissa that a tensor core reads."""
    return (tensor.detach().view(torch.int32) & -(2**13)).view(torch.float32)


@SEEDED
@given(st.integers(0, 99), st.sampled_from([1, 1.5]))
def test_a_kernel_that_rounds_to_tf32_is_judged_with_larger_steps(seed, error):
    generator = torch.Generator().manual_seed(seed)
    x, matrix, weight = (torch.randn(32, 32, generator=generator) for _ in range(3))
    slopes = Slopes(lambda x: [as_tf32(as_tf32(x) @ matrix) @ matrix], x, [weight], epsilon=2**-10)
    samples = slopes.samples(weight @ matrix.T @ matrix.T * error, 0.02)
    assert len(samples) > 2
    assert (sum(sample.is_wrong for sample in samples) >= 2) == (error != 1)


@SEEDED
@given(st.recursive(views() | st.floats() | st.text() | st.none() | st.integers(), st.lists, max_leaves=3))
def test_a_literal_makes_the_value_again(value):
    names = {"torch": torch, "with_strides": with_strides}
    again = eval(source_of(value), names)
    for (_, first), (_, second) in zip(leaves(value, ""), leaves(again, ""), strict=True):
        assert same_bytes(first, second) if isinstance(first, torch.Tensor) else repr(first) == repr(second)


@SEEDED
@given(SHAPES, st.integers(1, 30))
def test_chunks_cover_a_tensor_once(shape, most):
    whole, before = torch.arange(torch.Size(shape).numel()).view(shape), tensors._CHUNK
    tensors._CHUNK = most
    try:
        parts = list(tensors.chunks(whole))
    finally:
        tensors._CHUNK = before
    assert torch.equal(torch.cat([part.flatten() for _, (part,) in parts]), whole.flatten())
    assert all(part.numel() <= most and whole[tuple(origin)] == part.flatten()[0] for origin, (part,) in parts)
