import json
from xml.etree import ElementTree

import pytest

from .. import warm

KERNELS = """
import threading
import torch

LOCK = threading.Lock()
CALLS = []

def clean(x):
    return x.sin()

def noisy(x):
    y = x.sin()
    print("noise")
    return y.cos()

def looped(x):
    for _ in range(3):
        x = x + 1
        if x.sum() > 0:
            x = x * 2
    return x

def trailing(x):
    x.add_(1)
    torch._dynamo.graph_break()

def locked(x):
    with LOCK:
        return x + 1

def excused(x):
    print("noise")  # compilecheck: ignore[side-effect]
    return x + 1

def tagged(x, tag):
    return x + len(tag)

def generator(x):
    yield x + 1

def picky(x):
    if x.ndim != 2:
        raise ValueError("not a matrix")
    return x + 1

def raises_only_traced(x):
    if torch.compiler.is_compiling():
        raise ValueError("not while compiling")
    return x + 1

def with_fallback(x):
    try:
        return torch.compile(refused, backend="eager", fullgraph=True)(x)
    except Exception:
        return noisy(x)

def refused(x):
    print("noise")
    return x + 1

def compiled(fn, **options):
    return torch.compile(fn, backend="eager", **options)
"""


class Run:
    def __init__(self, pytester, *arguments, cold):
        files = ("--junitxml=junit.xml", "--compilecheck-output=report.json", "--compilecheck-format=json")
        is_on = "--compilecheck" in arguments
        arguments = "-p", "no:hypothesispytest", "-p", "no:benchmark", *files[: 3 if is_on else 1], *arguments
        if cold:  # for a test of what happens before torch is loaded
            done = pytester.runpytest_subprocess(*arguments)
            self.status, self.text = done.ret, done.stdout.str() + done.stderr.str()
        else:
            done = warm.python("-m", "pytest", f"--basetemp={pytester.path / 'temporary'}", *arguments)
            self.status, self.text = done.returncode, done.stdout + done.stderr
        # Where CI is set, pytest repeats each failure's whole message in its short summary.
        self.summary = self.text.partition("= compilecheck =")[2].partition("= short test summary info =")[0]
        junit, report = pytester.path / "junit.xml", pytester.path / "report.json"
        cases = list(ElementTree.parse(junit).iter("testcase")) if junit.exists() else []
        self.tests = [case.get("name") for case in cases]
        self.failures = {
            case.get("name"): part.get("message") for case in cases for part in case if part.tag in ("failure", "error")
        }
        self.report = json.loads(report.read_text()) if is_on and report.exists() else None


@pytest.fixture
def suite(pytester):
    pytester.makepyfile(kernels=KERNELS)

    def suite(source, *arguments, cold=False):
        if source:
            pytester.makepyfile(test_it=source)
        return Run(pytester, *arguments, cold=cold)

    return suite
