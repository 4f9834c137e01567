import json
import sys
from pathlib import Path

import pytest

from ..support import run


@pytest.fixture
def survey(write, monkeypatch):
    """Survey `widgets`, with this script as the command if there is one. Return the process and its report."""
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")  # a call with a handle is checked in a fork
    write("widgets/__init__.py", Path(__file__).with_name("widgets.py").read_text())

    def survey(script, *options, command=("script.py",), **process):
        write("script.py", f"import ctypes, os, torch, widgets\nx = torch.randn(4, 8)\n{script}\n")
        tail = ("--", sys.executable, *command) if script else ()
        done = run("survey", "widgets", "--backend", "aot_eager", "--format", "json", *options, *tail, **process)
        return done, json.loads(done.stdout)

    return survey
