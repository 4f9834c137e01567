"""Every cause in one run. `#! rule` marks each line that must be reported, and no other may be."""

import sys
import textwrap

import pytest
import torch

from compilecheck import check

from ...support import marked, reported

PRELUDE = """\
import contextlib, ctypes, functools, importlib, inspect, logging, os, re, struct, subprocess
import threading, time, warnings
import torch
import native
log = logging.getLogger("case")
LOCK = threading.Lock()
libc = ctypes.CDLL(None)
"""

BREAKING = {
    "inside a loop": """
        def fn(x):
            for step in range(3):
                print(step)  #! side-effect
                x = native.negate_(x + 1)  #! native-call
                if x.sum() > 1e9:  #! data-dependent
                    break
            os.path.exists("a")  #! file-io
            return x
    """,
    "inside with and try": """
        def fn(x):
            with LOCK:  #! lock
                libc.abs(1)  #! ctypes
                try:
                    log.info("a")  #! side-effect
                    {}["missing"]
                except KeyError:
                    subprocess.run(["true"])  #! subprocess
                finally:
                    time.sleep(0)  #! side-effect
            return x + 1
    """,
    "trailing": """
        def fn(x):
            y = x + 1
            print("done")  #! side-effect
            return y
    """,
    "build and launch on one line": """
        @functools.cache
        def library():
            subprocess.run(["true"])  #! subprocess
            return libc
        def fn(x):
            library().abs(1)  #! ctypes
            return x + 1
    """,
    "lazy property and launch on one line": """
        class Holder:
            @property
            def module(self):
                os.listdir(".")  #! file-io
                return native
        HOLDER = Holder()
        def fn(x):
            return HOLDER.module.negate_(x + 1)  #! native-call
    """,
    "two causes in one expression": """
        def fn(x):
            libc.abs(int(time.monotonic()))  #! side-effect ctypes
            return x + 1
    """,
    "behind a warm cache": """
        @functools.lru_cache
        def tile(width):
            os.stat(".")  #! file-io
            with LOCK:  #! lock
                subprocess.run(["true"])  #! subprocess
            return width // 2
        tile(4)
        def fn(x):
            return x.reshape(-1, tile(4))
    """,
    "only on the first call": """
        BUILT = {}
        def kernel():
            if not BUILT:
                inspect.getsource(kernel)  #! source-inspection
                BUILT["k"] = torch.sin
            return BUILT["k"]
        def fn(x):
            return kernel()(x)
    """,
    "only after the first call": """
        CALLS = []
        def fn(x):
            if CALLS:
                print("again")  #! side-effect
                libc.abs(1)  #! ctypes
            CALLS.append(1)
            return x + 1
    """,
    "one odd layer among many": """
        class Loud(torch.nn.Module):
            def forward(self, x):
                print("layer")  #! side-effect
                return x + 1
        class Odd(torch.nn.Module):
            def forward(self, x):
                return native.negate_(x + 1)  #! native-call
        fn = torch.nn.Sequential(*[Loud() for _ in range(20)], Odd(), Loud())
    """,
    "another callee on a later pass": """
        def loud(x):
            print("x")  #! side-effect
            return x
        def fn(x):
            for step in [loud] * 10 + [native.negate_]:
                x = step(x + 1)  #! native-call
            return x
    """,
    "a branch taken on a later pass": """
        def fn(x):
            for step in range(100):
                log.debug("step")  #! side-effect
                if step == 99:
                    libc.abs(1)  #! ctypes
            return x + 1
    """,
    "methods, super and private names": """
        class Base(torch.nn.Module):
            def forward(self, x):
                libc.abs(1)  #! ctypes
                return x
        class Child(Base):
            __gain = 2
            def forward(self, x):
                print("a")  #! side-effect
                x = super().forward(x) * self.__gain
                os.getcwd()  #! file-io
                return x
        fn = Child()
    """,
    "closures and globals": """
        TOTAL = 0
        def make():
            count = 0
            def fn(x):
                global TOTAL
                nonlocal count
                print("a")  #! side-effect
                count += 1
                TOTAL += 1
                LOCK.acquire()  #! lock
                LOCK.release()  #! lock
                return x + 1
            return fn
        fn = make()
    """,
    "a generator context manager": """
        @contextlib.contextmanager
        def timed():
            began = time.monotonic()  #! side-effect
            yield
            log.info("took %s", began)  #! side-effect
        def fn(x):
            with timed():
                return native.negate_(x + 1)  #! native-call
    """,
    "a comprehension": """
        def loud(x):
            print("x")  #! side-effect
            return x + 1
        def fn(x):
            return [native.negate_(loud(part)) for part in x.chunk(2)]  #! native-call
    """,
    "a lambda as the target": """
        def loud(x):
            print("x")  #! side-effect
            return x + 1
        def foreign(x):
            libc.abs(1)  #! ctypes
            return x
        fn = lambda x: foreign(loud(x))
    """,
    "forward and backward": """
        class Negate(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x):
                out = native.negate_(x.clone())  #! native-call
                ctx.save_for_backward(x)
                ctx.gain = 1
                return out
            @staticmethod
            def backward(ctx, grad):
                print("backward")  #! side-effect
                (x,) = ctx.saved_tensors
                return native.negate_(grad * ctx.gain)  #! native-call
        WEIGHT = torch.ones(4, requires_grad=True)
        def fn(x):
            return Negate.apply(x * WEIGHT)
    """,
    "under a checkpoint": """
        from torch.utils.checkpoint import checkpoint
        def block(x):
            log.info("a")  #! side-effect
            libc.abs(1)  #! ctypes
            return x.sin()
        def fn(x):
            return checkpoint(block, x, use_reentrant=False)
    """,
    "behind disable": """
        class Hidden(torch.nn.Module):
            @torch.compiler.disable
            def forward(self, x):
                return native.negate_(x + 1)  #! native-call
        HIDDEN = Hidden()
        WHOLE = torch.compiler.disable(torch.nn.ReLU())
        def fn(x):
            x = HIDDEN(x)  #! compiler-disable
            return WHOLE(x)  #! compiler-disable
    """,
    "a missing fake behind a break": """
        @torch.library.custom_op("ops::shift", mutates_args=())
        def shift(x: torch.Tensor) -> torch.Tensor:
            print("inside the op")
            return x + 1
        def fn(x):
            x = native.negate_(x + 1)  #! native-call
            return shift(x)  #! missing-fake
    """,
    "a fake that reads data": """
        @torch.library.custom_op("ops::shift", mutates_args=())
        def shift(x: torch.Tensor) -> torch.Tensor:
            return x + 1
        shift.register_fake(lambda x: torch.from_numpy(x.numpy()))
        def fn(x):
            return shift(x)  #! missing-fake
    """,
    "an address passed to an op": """
        @torch.library.custom_op("ops::at", mutates_args=())
        def at(x: torch.Tensor, address: int) -> torch.Tensor:
            return x + 1
        at.register_fake(lambda x, address: x + 1)
        def fn(x):
            return at(x, x.data_ptr())  #! data-pointer
    """,
    "packing an address": """
        def fn(x):
            struct.pack("P", x.data_ptr())  #! buffer-packing
            return x + 1
    """,
    "an optional import": """
        def fn(x):
            try:
                import no_such_module_anywhere  #! file-io
            except ImportError:
                print("fallback")  #! side-effect
            return x + 1
    """,
    "cffi": """
        import cffi
        ffi = cffi.FFI()
        ffi.cdef("int abs(int);")
        c = ffi.dlopen(None)
        def fn(x):
            value = ffi.cast("int", 1)  #! ctypes
            c.abs(value)  #! ctypes
            return x + 1
    """,
    "an unknown break behind a known one": """
        def fn(x):
            print("a")  #! side-effect
            torch._dynamo.graph_break()  #! other-break
            return x + 1
    """,
    "values of tensors": """
        def fn(x):
            if torch.equal(x, x):  #! data-dependent
                x = x + 1
            while x.sum() > 1e9:  #! data-dependent
                x = x / 2
            return [x, x][x[0, :2].argmax()]  #! data-dependent
    """,
    "standard streams": """
        import sys
        def fn(x):
            sys.stderr.write("")  #! side-effect
            with open(__file__) as file:  #! file-io
                for line in file:  #! file-io
                    break
            return x + 1
    """,
    # What follows would compile but for the one marked line.
    "guarded code behind a break": """
        from torch.compiler import is_compiling
        def compiling():
            return torch.compiler.is_dynamo_compiling()
        def fn(x):
            for step in range(2):
                time.sleep(0)  #! side-effect
                if not is_compiling():
                    print("a")
                if not compiling():
                    libc.abs(1)
                if not torch._dynamo.is_compiling():
                    log.info("b")
            return x + 1
    """,
    "opaque code behind a break": """
        @torch.compiler.assume_constant_result
        def tile():
            subprocess.run(["true"])
            return 2
        @torch.library.custom_op("ops::negate", mutates_args=())
        def negate(x: torch.Tensor) -> torch.Tensor:
            with LOCK:
                return native.negate_(x.clone())
        negate.register_fake(lambda x: x.clone())
        def fn(x):
            print("a")  #! side-effect
            return negate(x) * tile()
    """,
    "a native callback": """
        def callback():
            print("from C")
        def fn(x):
            native.call(callback)  #! native-call
            return x + 1
    """,
    "iterators made before a break": """
        def fn(x):
            parts = (part * 2 for part in x.chunk(2))
            pairs = zip(range(2), x.chunk(2))
            order = iter([0, 1])
            items = {"a": x}.items()
            print("a")  #! side-effect
            total = sum(parts)
            for index, part in pairs:
                total = total + part * next(order)
            for name, value in items:
                total = total + value.sum()
            return total
    """,
    "a context made before a break": """
        def fn(x):
            context = torch.no_grad()
            print("a")  #! side-effect
            with context:
                return x + 1
    """,
    "an exception that the caller catches": """
        def attempt(x):
            print("a")  #! side-effect
            raise NotImplementedError
        def fn(x):
            try:
                return attempt(x)
            except NotImplementedError:
                return x + 1
    """,
    "state built up by a loop": """
        def fn(x):
            parts = []
            for part in x:
                log.info("row")  #! side-effect
                parts.append(part)
            return torch.stack(parts) @ torch.ones(4, 2) + torch.ones(4, 2)
    """,
    "results of a break fed to what traces": """
        import math
        def fn(x):
            tile = native.tile()  #! native-call
            name = os.path.join("a", f"{tile}.txt")
            width = math.ceil(tile / 2)
            if tile is None or not isinstance(tile, int):
                print("never")
            return x.reshape(-1, width) * len(name)
    """,
}


@pytest.fixture
def case(load, extension_folder, monkeypatch):
    monkeypatch.syspath_prepend(extension_folder)
    return lambda source: load(PRELUDE + textwrap.dedent(source))


def check_eager(module):
    return check(module.fn, (torch.randn(4, 4),), backends="eager")


@pytest.mark.parametrize("name", BREAKING)
def test_every_cause_and_no_other(case, name):
    module = case(BREAKING[name])
    report = check_eager(module)
    assert reported(report) == marked(module), report.to_text(verbose=True)
    assert not [gap for gap in report.result.not_checked if gap.what == "further breaks"]


@pytest.mark.skipif(torch.__version__ < "2.9", reason="this torch breaks at .item() itself")
def test_a_value_read_before_one_break_causes_another(case):
    module = case("""
        def fn(x):
            count = (x > 0).sum().item()
            print("counted")  #! side-effect
            if count > 3:  #! data-dependent
                x = x + 1
            return x
    """)
    assert reported(check_eager(module)) == marked(module)


def test_causes_inside_a_cached_property(case):
    module = case("""
        class Kernel:
            @functools.cached_property
            def tile(self):
                subprocess.run(["true"])  #! subprocess
                os.stat(".")  #! file-io
                return 2
        KERNEL = Kernel()
        def fn(x):
            return x * KERNEL.tile
    """)
    report = check_eager(module)
    assert [found for found in reported(report) if found[1] != "lock"] == marked(module)
    assert all("cached_property" in finding.message for finding in report.findings if finding.rule == "lock")


def test_code_that_only_looks_suspicious(case):
    module = case("""
        ARCH = subprocess.check_output(["uname"])
        class Pool:
            def acquire(self, x): return x + 1
            def open(self, x): return x * 2
        lock = Pool()
        def fn(x):
            x.data_ptr()
            if not torch.compiler.is_compiling():
                print("uncompiled")
            return lock.open(lock.acquire(x)) * len(ARCH)
    """)
    assert reported(check_eager(module)) == []


def test_a_repeated_kernel_is_one_finding_with_a_count(case):
    module = case("""
        def launch(x):
            libc.abs(
                1,
            )
            return x
        class Layer(torch.nn.Module):
            def forward(self, x):
                with LOCK:
                    return launch(x + 1)
        fn = torch.nn.Sequential(*[Layer() for _ in range(12)])
    """)
    findings = check_eager(module).findings
    assert [(finding.rule, finding.count) for finding in findings] == [("lock", 12), ("ctypes", 12)]


def test_a_function_without_source_is_searched_as_far_as_it_can_be(case):
    module = case("""
        def later(x):
            libc.abs(1)  #! ctypes
            return x
        exec("def generated(x):\\n    print(1)\\n    return later(x)")
        def fn(x):
            return generated(x + 1)  #! side-effect
    """)
    assert reported(check_eager(module)) == marked(module)


def test_a_debuggers_trace_function_is_put_back(case):
    def tracer(frame, event, value):
        return None

    module, earlier = case(BREAKING["trailing"]), sys.gettrace()
    sys.settrace(tracer)
    try:
        check_eager(module)
        assert sys.gettrace() is tracer
    finally:
        sys.settrace(earlier)
    assert not torch.compiler.is_compiling()
