"""The audit goes on in the process that has traced the target."""

from unittest import TestCase

from ..support import run_here, trace

COUNTS_IMPORTS = """
    import os
    from pathlib import Path

    import torch

    IMPORTS = Path(__file__).with_name("imports")
    with open(IMPORTS, "a") as imports:
        imports.write("x")

    @torch.library.custom_op("counted::scale", mutates_args=())
    def scale(x: torch.Tensor) -> torch.Tensor:
        if x.stride(-1) != 1:
            REFUSE
        x.detach().numpy()[...] *= 2
        return x.clone()

    scale.register_fake(torch.empty_like)

    def fn(x):
        return scale(x)
"""
ARGUMENTS = ("m.py:fn", "-i", "f32[4,8]", "--backend", "eager")


def rules(result):
    return {finding["rule"] for finding in result["findings"]}


def test_the_target_is_imported_once(write, tmp_path):
    write("m.py", COUNTS_IMPORTS.replace("REFUSE", "raise ValueError"))
    assert "undeclared-mutation" in rules(trace(*ARGUMENTS)["m.py:fn"])
    assert (tmp_path / "imports").read_text() == "x"


def test_after_a_crash_a_new_process_starts_the_audit_again(write, tmp_path):
    write("m.py", COUNTS_IMPORTS.replace("REFUSE", """IMPORTS.read_text() == "x" and os.abort()"""))
    result = trace(*ARGUMENTS)["m.py:fn"]
    assert "undeclared-mutation" in rules(result)
    assert (tmp_path / "imports").read_text() == "xx"
    assert not any("SIGABRT" in gap["reason"] for gap in result["not_checked"])


def test_the_debug_log_shows_a_call_that_a_kernel_refuses(write):
    source = COUNTS_IMPORTS.replace("x.stride(-1) != 1", "x.abs().max() > 20")
    write("m.py", source.replace("REFUSE", 'raise ValueError("too large")'))
    with TestCase().assertLogs("compilecheck", "DEBUG") as logs:
        run_here("trace", *ARGUMENTS)
    assert "counted::scale raised ValueError: too large" in "\n".join(logs.output)
