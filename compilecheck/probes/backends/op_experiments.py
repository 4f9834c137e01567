"""Runs one custom op by itself, to find out why the compiled target fails at that op."""

from ..._torch import dispatch, entry, isolation
from ..._torch.dispatch import Arguments, Overload
from ...values.copying import copied


def fails_alone(op: Overload, arguments: Arguments, error: type[BaseException]) -> bool:
    """Return whether a graph with only this call fails under `aot_eager`, with that kind of error."""
    args, kwargs = dispatch.split(op, copied(dict(arguments)))
    try:
        with isolation.fresh_dynamo(), isolation.quiet():
            entry.compile_apart(op, backend="aot_eager")(*args, **kwargs)
    except Exception as raised:
        return type(getattr(raised, "inner_exception", raised)) is error
    return False
