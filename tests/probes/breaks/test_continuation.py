"""A continuation is only traced, but running it shows that it means what the original does."""

import random
import sys

import pytest

from compilecheck.probes.breaks import continuation
from compilecheck.probes.target import source


def random_block(chance, depth, indent):
    lines = []
    for _ in range(chance.randint(1, 3)):
        if depth and chance.random() < 0.5:
            lines += [
                f"{indent}if a % {chance.randint(2, 3)}:",
                *random_block(chance, depth - 1, indent + "  "),
            ]
            if chance.random() < 0.5:
                lines += [f"{indent}else:", *random_block(chance, depth - 1, indent + "  ")]
        elif chance.random() < 0.3:
            lines += [f"{indent}b = (", f"{indent}  b * 3", f"{indent}  + a)"]
        else:
            lines.append(f"{indent}a = a + b + {chance.randint(0, 9)}")
    return lines


@pytest.mark.parametrize("seed", range(30))
def test_resuming_at_any_statement_gives_the_same_result(load, seed):
    module = load("\n".join(["def fn(a, b):", *random_block(random.Random(seed), 3, "  "), "  return a, b"]))
    body, resumed, visited = source.body_of(module.fn.__code__), [], set()

    def tracer(frame, event, value):
        statement = body.by_line.get(frame.f_lineno) if event == "line" else None
        if statement and statement not in visited:
            visited.add(statement)
            resumed.append(continuation.from_statement(frame, body, statement))
        return tracer

    earlier = sys.gettrace()
    sys.settrace(tracer)
    try:
        expected = module.fn(seed, 1)
    finally:
        sys.settrace(earlier)
    assert len(resumed) > 1
    assert {rest.function(*rest.variables) for rest in resumed} == {expected}
