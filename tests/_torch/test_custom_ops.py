import pytest
import torch

from compilecheck._torch.custom_ops import shown_to_the_profiler

SOURCE = """
    import compilecheck
    import torch

    @compilecheck.custom_op("ops::ours", mutates_args=())
    def ours(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    @torch.library.custom_op("ops::theirs", mutates_args=())
    def theirs(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    ours.register_fake(lambda x: torch.empty_like(x))
    theirs.register_fake(lambda x: torch.empty_like(x))

    def fn(x):
        return theirs(ours(x))
"""


@pytest.mark.parametrize("is_compiled", [False, True])
def test_the_profiler_sees_each_call_of_either_wrapper_once(load, is_compiled):
    module = load(SOURCE)
    function = torch.compile(module.fn, fullgraph=True) if is_compiled else module.fn
    function(torch.ones(3))
    with shown_to_the_profiler(), torch.profiler.profile() as profile:
        function(torch.ones(3))
    names = [event.name.partition("::") for event in profile.events()]
    assert [name for namespace, _, name in names if namespace == module.__name__] == ["ours", "theirs"]
