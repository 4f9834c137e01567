import pytest
import torch

from compilecheck.fixing.reasons import Reason

from .conftest import both_ways


def compiled(module):
    return torch.compile(module.fn, fullgraph=True, backend="aot_eager")


@both_ways
def test_a_cached_probe_runs_while_compiling(fix, plain):
    fixed = fix(
        """
        import functools
        import subprocess

        @functools.cache
        def tile(width):
            return width // 2 + subprocess.run(["true"]).returncode

        def fn(x):
            return x[:, : tile(x.shape[-1])].relu()
        """,
        plain=plain,
    )
    fixed.holds().tile.cache_clear()


def test_a_process_that_is_asked_at_each_call_is_still_asked(fix):
    fixed = fix(
        """
        import subprocess

        def fn(x):
            arch = subprocess.check_output(["uname", "-m"], text=True).strip()
            return x.relu() if arch.startswith("x") else x.tanh()
        """
    )
    fixed.holds()
    assert "hoist(recheck=True)" in fixed.code


@both_ways
def test_a_lazy_build_that_returns_a_function(fix, plain):
    fixed = fix(
        """
        _BUILT = None

        def built():
            global _BUILT
            if _BUILT is None:
                scope = {}
                exec("def kernel(x): return x.sigmoid() * x", scope)
                _BUILT = scope["kernel"]
            return _BUILT

        def fn(x):
            return built()(x) + 1
        """,
        plain=plain,
    )
    fixed.holds()


_TUNED = """
    import json
    import pathlib

    TABLE = pathlib.Path(__file__).with_name("tuned.json")
    TABLE.write_text('{"gain": 2.0}')

    def fn(x):
        with open(TABLE) as file:
            gain = json.load(file)["gain"]
        return x * gain
    """


@both_ways
def test_a_file_that_is_read_at_each_call_still_is(fix, plain):
    module = fix(_TUNED, plain=plain).holds()
    function = compiled(module)
    assert function(torch.ones(1)).item() == 2
    module.TABLE.write_text('{"gain": 7.0}')
    assert function(torch.ones(1)).item() == 7


_REGISTRY = """
    import threading

    LOCK, SETTINGS = threading.Lock(), {"gain": 2.0}

    def set_gain(gain):
        with LOCK:
            SETTINGS["gain"] = gain

    def gain():
        with LOCK:
            return SETTINGS["gain"]

    def fn(x):
        return x * gain()
    """


@both_ways
def test_a_lock_is_kept_and_what_it_guards_stays_live(fix, plain):
    fixed = fix(_REGISTRY, plain=plain)
    module = fixed.holds()
    assert fixed.code.count("with LOCK:") == 2
    function = compiled(module)
    function(torch.ones(1))
    module.set_gain(5.0)
    assert function(torch.ones(1)).item() == 5


def test_a_counter_under_a_lock_is_no_constant(fix):
    fixed = fix(
        """
        import threading

        LOCK, CALLS = threading.Lock(), [0]

        def step():
            with LOCK:
                CALLS[0] += 1
                return CALLS[0]

        def fn(x):
            return x * step()
        """
    )
    fixed.is_declined(Reason.NOT_REPRODUCIBLE)


@pytest.mark.skipif(torch.__version__ < "2.9", reason="fullgraph does not capture `item` by itself")
def test_a_value_from_a_tensor_is_no_constant(fix):
    fixed = fix(
        """
        import struct

        def halved(value):
            return memoryview(struct.pack("f", value)).cast("f")[0] / 2

        def fn(x):
            return x * halved(x.max().item())
        """
    )
    fixed.holds()
    assert "mutates_args=()" in fixed.code
    assert "hoist" not in fixed.code


def test_a_lock_that_is_made_and_not_taken_is_kept(fix):
    fixed = fix(
        """
        import threading

        class Parts:
            def __init__(self):
                self.lock = threading.RLock()
                self.items = []

        def fn(x):
            parts = Parts()
            parts.items.append(x)
            return parts.items[0] + 1
        """
    )
    parts = fixed.holds().Parts()
    assert parts.lock is parts.lock
    assert parts.lock.acquire()


def test_logging_and_timing_are_skipped_only_while_compiling(fix, capsys):
    fixed = fix(
        """
        import time

        TIMES = []

        def fn(x):
            began = time.perf_counter()
            y = x.sin()
            elapsed = time.perf_counter() - began
            TIMES.append(elapsed)
            print("largest", y.max().item(), "after", elapsed)
            return y + 1
        """
    )
    module = fixed.holds()
    assert len(module.TIMES) == 1  # from the one uncompiled call
    capsys.readouterr()
    module.fn(torch.ones(1))
    assert (len(module.TIMES), "largest" in capsys.readouterr().out) == (2, True)
    assert "+        # Changes behaviour" in fixed.result.fix.diff


def test_a_time_that_the_result_depends_on_is_not_skipped(fix):
    fix("\nimport time\n\ndef fn(x):\n    now = time.time()\n    return x * (now > 0)\n").is_declined(
        Reason.AFFECTS_RESULT
    )


@pytest.mark.parametrize(
    "body",
    [
        "rest = x.data_ptr() % 16\n    return x if not rest else x.clone()",
        "if x.data_ptr() % 16 == 0:\n        return x\n    return x.clone()",
    ],
)
def test_a_copy_that_depends_on_an_address_is_always_made(fix, body):
    fix(f"\ndef aligned(x):\n    {body}\n\ndef fn(x):\n    return aligned(x).sum(0)\n").holds()


def test_another_branch_on_an_address_is_left(fix):
    fix("\ndef fn(x):\n    return x + 1 if x.data_ptr() % 16 else x - 1\n").is_declined(Reason.NEW_FINDING)


@both_ways
def test_a_shared_decorator_gives_each_function_its_code(fix, plain):
    fixed = fix(
        """
        def in_float32(function):
            def call(x):
                return function(x.float()).to(x.dtype)
            return call

        *others, fn = [in_float32(getattr(torch, name)) for name in "sin cos tan exp abs neg relu tanh sigmoid".split()]
        for other in others:
            torch.compile(other, backend="eager")(torch.ones(4))
        """,
        plain=plain,
    )
    module = fixed.holds()
    assert module.fn.__code__ is not module.others[0].__code__


def test_a_build_that_is_kept_by_a_setting_follows_that_setting(fix):
    fixed = fix(
        """
        class Power:
            def __init__(self):
                self.exponent, self.kernels = 2, {}

            def set_exponent(self, exponent):
                self.exponent = exponent

            def build(self):
                scope = {}
                exec(f"def kernel(x): return x ** {self.exponent}", scope)
                return scope["kernel"]

            def kernel(self):
                if self.exponent not in self.kernels:
                    self.kernels[self.exponent] = self.build()
                return self.kernels[self.exponent]

        POWER = Power()

        def fn(x):
            return POWER.kernel()(x)
        """
    )
    module = fixed.holds()
    function, x = compiled(module), torch.tensor(2.0)
    assert function(x).item() == 4
    module.POWER.set_exponent(3)
    assert function(x).item() == 8
