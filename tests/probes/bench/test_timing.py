import json
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from compilecheck.commands.bench import pace_of, summarised
from compilecheck.model.phrases import amount_of_memory, duration
from compilecheck.model.report import Outcome, Pace
from compilecheck.model.timings import Timed, WarmedUp

from ...support import run_here


def test_the_command(write):
    write("m.py", "def fn(x):\n    return (x @ x) @ x\n")
    done = run_here(
        "bench", "m.py:fn", "-i", "f32[64,64]", "--backend", "eager", "--seconds", "0.05", "--format", "json"
    )
    report = json.loads(done.stdout)
    timed = report["results"][0]["bench"]
    assert (done.returncode, done.stderr, report["command"]) == (0, "", "bench")
    assert timed["rounds"] >= 12
    for timing in timed["timings"].values():
        assert 0 < timing["low"] <= timing["median"] <= timing["high"]
        assert timing["peak_bytes"] == 2 * 64 * 64 * 4
    assert [one["compile_seconds"] is None for one in timed["timings"].values()] == [True, False]


@pytest.mark.parametrize("seconds", ["0", "-1", "nan", "inf", "601"])
def test_a_wrong_duration_is_refused(seconds):
    done = run_here("bench", "m.py:fn", f"--seconds={seconds}")
    assert done.returncode == 2
    assert done.stderr == "error: the seconds to time for must be above 0, and below the time limit of 600.\n"


def test_a_wrong_result_is_not_timed(bench):
    result = bench("def fn(x):\n    return x + torch.compiler.is_compiling()")
    assert ([one.rule for one in result.findings], result.outcome, result.bench) == (
        ["wrong-result"],
        Outcome.FINDINGS,
        None,
    )


def test_a_backend_that_fails_is_a_finding(bench):
    result = bench(
        """
        @torch.library.custom_op("t::one_way", mutates_args=())
        def one_way(x: torch.Tensor) -> torch.Tensor:
            return -x
        one_way.register_fake(lambda x: torch.empty_like(x))
        one_way.register_autograd(lambda ctx, grad: torch.from_numpy(-grad.numpy()))
        def fn(x):
            return one_way(x)
    """,
        specs=("f32[4]:grad",),
    )
    assert ([one.rule for one in result.findings], result.bench) == (["backend-failure"], None)


def test_a_target_with_breaks_is_timed_as_it_is(bench):
    result = bench("def fn(x):\n    x = x.sin()\n    print()\n    return x.cos()")
    assert (result.outcome, list(result.bench.timings)) == (Outcome.PASS, ["uncompiled", "aot_eager"])
    assert "timed as it is, in 2 graphs" in result.notes[0]


@pytest.mark.parametrize("gradients", [True, False])
def test_a_module_is_timed_with_its_backward_unless_asked(bench, gradients):
    result = bench("fn = torch.nn.Linear(8, 8)", specs=("f32[2,8]",), no_grad=not gradients)
    assert result.bench.backward is gradients


def test_state_is_put_back_between_rounds(bench):
    result = bench("""
        position, cache = torch.zeros(1, dtype=torch.int64), torch.zeros(3, 8)
        def fn(x):
            cache.index_copy_(0, position, x[:1])
            position.add_(1)
            return cache.sum()
    """)
    assert (result.outcome, result.backends["aot_eager"].compared) == (Outcome.PASS, True)
    assert result.bench


def test_a_crash_after_the_timing_leaves_the_figures(bench):
    result = bench("""
        import os
        @torch.library.custom_op("t::fragile", mutates_args=("x",))
        def fragile(x: torch.Tensor, crash: bool) -> None:
            if crash:
                os.abort()
        def fn(x):
            fragile(x, False)
    """)
    assert (result.outcome, list(result.bench.timings)) == (Outcome.PASS, ["uncompiled", "aot_eager"])
    assert any(gap.what.startswith("declared writes") and "SIGABRT" in gap.reason for gap in result.not_checked)


def test_a_target_that_raises_is_its_own_error(bench):
    assert bench("def fn(x):\n    raise ValueError('no')", specs=("f32[2]",)).outcome is Outcome.TARGET_ERROR


def noisy(generator, drifts, factor):
    return [factor * drift * generator.lognormvariate(0, 0.05) for drift in drifts]


def test_noise_is_no_difference_and_a_difference_shows_through_drift():
    generator, paces = random.Random(0), {1.0: [], 0.7: [], 1.4: []}
    for _ in range(200):
        drifts = [generator.uniform(1, 3) for _ in range(generator.randint(12, 60))]
        for factor, seen in paces.items():
            seen.append(pace_of(noisy(generator, drifts, factor), noisy(generator, drifts, 1)))
    assert paces[1.0].count(Pace.SAME) >= 198
    assert (set(paces[0.7]), set(paces[1.4])) == ({Pace.FASTER}, {Pace.SLOWER})


def test_a_steady_difference_of_one_per_cent_is_none():
    assert pace_of([0.99] * 100, [1.0] * 100) is Pace.SAME


def test_compiling_pays_off_only_where_it_is_faster():
    rounds = {"uncompiled": (0.5,) * 12, "inductor": (0.25,) * 12, "eager": (0.5,) * 12}
    warmed = [WarmedUp(way, 10.1, False, False) for way in ("inductor", "eager")]
    timings = summarised([*warmed, Timed("CPU", False, rounds)]).timings
    assert [(one.speedup, one.pays_off_after) for one in timings.values()] == [(None, None), (2, 41), (1, None)]


@settings(derandomize=True, max_examples=200)
@given(st.floats(1e-9, 1e5), st.integers(0, 2**45))
def test_amounts_read_back_to_three_digits(seconds, size):
    units = {"s": 1, "ms": 1e-3, "us": 1e-6, "B": 1, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30}
    for spelled, value in ((duration(seconds), seconds), (amount_of_memory(size), size)):
        number, unit = spelled.split()
        assert "e" not in number
        assert float(number) * units[unit] == pytest.approx(value, rel=0.006)


def test_a_cache_that_grows_is_timed_at_one_length(bench):
    result = bench("""
        import types
        def fn(x, cache):
            assert len(cache.keys) == 3
            cache.keys = torch.cat([cache.keys, x])
            return cache.keys.sum()
        def example_inputs():
            return torch.ones(1), types.SimpleNamespace(keys=torch.ones(3))
    """)
    assert (result.outcome, bool(result.bench)) == (Outcome.PASS, True)
