"""Post-load hooks, and ops in other processes."""

import functools
import pickle

import pytest
import torch
from torch import Tensor

from compilecheck import jit_op

from .support import fresh_name, python

X = torch.ones(2)


def counting(events, **options):
    @jit_op(fresh_name(), returns="x", **options)
    def step(kernel, x: Tensor):
        events.append("launch")

    return step


def test_once_for_each_module_before_its_first_launch():
    events = []

    def note(module, device):
        events.append((module, device.type))

    handles = iter([(1000, 2000), (2000, 3000)])
    step = counting(events, build=lambda: next(handles), modules=lambda kernel: kernel, post_load=[note])
    for x in (X, X, X.double(), X.double()):
        step(x)
    counting(events, kernel=3000, post_load=note)(X)
    assert events == [(1000, "cpu"), (2000, "cpu"), "launch", "launch", (3000, "cpu"), *["launch"] * 3]


def test_a_hook_that_is_added_later():
    events = []
    step = counting(events, kernel="kernel")
    step(X)
    step.register_post_load(events.append)
    step(X)
    step(X)
    assert events == ["launch", "kernel", "launch", "launch"]


def test_a_kernel_whose_hook_failed_never_launches():
    events = []

    def fail_once(module):
        events.append("hook")
        if len(events) == 1:
            raise ConnectionError("no peers")

    precompiled = counting(events, kernel=object(), post_load=fail_once)
    with pytest.raises(ConnectionError, match="no peers"):
        precompiled(X)
    with pytest.raises(RuntimeError, match=r"hook .*fail_once failed on this kernel") as caught:
        precompiled(X)
    assert isinstance(caught.value.__cause__, ConnectionError)
    assert events == ["hook"]

    events.clear()
    rebuilt = counting(events, build=lambda: object(), post_load=fail_once)
    with pytest.raises(ConnectionError):
        rebuilt(X)
    rebuilt(X)
    assert events == ["hook", "hook", "launch"]


@pytest.mark.parametrize("options", [{"build": lambda: None}, {"kernel": 1, "modules": lambda kernel: []}])
def test_hooks_with_nothing_to_run_on(options):
    events = []
    with pytest.raises(RuntimeError, match="nothing was loaded to run them on"):
        counting(events, post_load=events.append, **options)(X)
    assert events == []


class Runtime:
    def initialize(self, module): ...

    @classmethod
    def of_the_class(cls, module): ...

    @staticmethod
    def static(module): ...


def nested():
    def inner(module): ...

    return inner


@pytest.mark.parametrize(
    ("hook", "name"),
    [
        (lambda module: None, "<lambda>"),
        (nested(), "nested.<locals>.inner"),
        (Runtime().initialize, "Runtime.initialize"),
        (Runtime.of_the_class, "Runtime.of_the_class"),
        (functools.partial(print), "functools.partial"),
        (functools.wraps(nested)(lambda module: None), "test_hooks.nested"),
    ],
)
def test_a_hook_that_cannot_be_found_again_stops_pickling(hook, name):
    step = counting([], kernel=1, post_load=[Runtime.static])
    assert pickle.loads(pickle.dumps(step)) is step
    step.register_post_load(hook)
    with pytest.raises(pickle.PicklingError, match=name):
        pickle.dumps(step)


def test_in_spawned_and_forked_workers(write):
    write(
        "kernels.py",
        """
        import os, torch, compilecheck

        def first(module):
            module.append(("first", os.getpid()))

        @compilecheck.jit_op("workers::count", build=lambda: [], fake=compilecheck.like("x"), post_load=first)
        def count(kernel, x: torch.Tensor) -> torch.Tensor:
            return x * sum(pid == os.getpid() for _, pid in kernel)
        """,
    )
    write(
        "main.py",
        """
        import multiprocessing, os, pickle, torch, compilecheck

        @compilecheck.custom_op("workers::double", mutates_args=())
        def double(x: torch.Tensor) -> torch.Tensor:
            return x * 2

        def second(module):
            module.append(("second", os.getpid()))

        def work(pickled):
            try:
                return [op(torch.ones(())).item() for op in pickle.loads(pickled) * 2]
            except pickle.UnpicklingError as error:
                return error

        if __name__ == "__main__":
            from kernels import count
            count.register_post_load(second)
            hidden = compilecheck.custom_op("workers::hidden", double._init_fn, mutates_args=())
            print(work(pickle.dumps([count, double])))
            for method in ("fork", "spawn"):
                with multiprocessing.get_context(method).Pool(1) as pool:
                    print(pool.apply(work, [pickle.dumps([count, double])]))
                    if method == "spawn":
                        print(pool.apply(work, [pickle.dumps([hidden])]))
        """,
    )
    *results, refusal = python("main.py", cold=True).stdout.splitlines()
    assert results == ["[2.0, 2.0, 2.0, 2.0]"] * 3
    assert "did not define the op workers::hidden" in refusal
