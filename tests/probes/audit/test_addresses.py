"""An op that keeps a cache by address is judged the same way whichever addresses the allocator hands out."""

import pytest
import torch

from compilecheck import check

from ... import warm
from ...support import trace

pytestmark = pytest.mark.fork

SOURCE = """
    import functools
    import torch

    @functools.cache
    def entry(key):
        return []

    @torch.library.custom_op("ops::project", mutates_args=())
    def project(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        if not (packed := entry((weight.data_ptr(), weight.shape))):
            packed += [weight.T.clone(), {held}]
        return x @ packed[0]

    project.register_fake(lambda x, weight: x.new_empty(x.shape[0], weight.shape[0]))
    WEIGHT = torch.randn(8, 8)

    def fn(x):
        return project(x, {weight})
"""


def checked(load, weight, held="None"):
    return check(load(SOURCE.format(weight=weight, held=held)).fn, (torch.randn(4, 8),), backends="eager")


def test_a_cache_by_the_address_of_a_computed_tensor_is_an_error(load):
    (finding,) = checked(load, "WEIGHT * x.mean()").findings
    assert (finding.rule, finding.severity.value) == ("wrong-result", "error")
    assert "cache by the address of `weight`" in finding.remedy


@pytest.mark.parametrize(
    ("weight", "held"), [("WEIGHT", "weight"), ("WEIGHT", "None"), ("WEIGHT * x.mean()", "weight")]
)
def test_a_cache_whose_tensors_stay_alive_is_only_listed(load, weight, held):
    report = checked(load, weight, held)
    assert [finding for finding in report.findings if finding.severity.value == "error"] == []
    assert "it keeps a cache by the address of `weight`" in [gap.reason for gap in report.result.not_checked]


OFFSETS = """
    import weakref
    import torch

    LENGTHS = {{}}

    @torch.library.custom_op("ops::repeat", mutates_args=())
    def repeat(x: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
        if (key := offsets.data_ptr()) not in LENGTHS:
            LENGTHS[key] = offsets.diff()
            {then}
        return x.contiguous() * LENGTHS[key].max()

    repeat.register_fake(lambda x, offsets: x.new_empty(x.shape))

    def fn(x):
        return repeat(x, torch.arange(5) * len(x))

    def example_inputs():
        return (torch.ones(4, 8),)
"""


def test_a_cache_by_the_address_of_integers_is_an_error_with_a_script_that_fails_until_it_is_removed(write):
    write("stale.py", OFFSETS.format(then=""))
    (finding,) = trace("stale.py:fn", "--backend", "eager", "--repro", "scripts")["stale.py:fn"]["findings"]
    assert "cache by the address of `offsets`" in finding["remedy"]
    assert "AssertionError" in warm.python(finding["repro"]).stderr

    write("stale.py", OFFSETS.format(then="").replace("not in LENGTHS", "or True"))
    assert warm.python(finding["repro"]).stdout == "The fault does not show.\n"


def test_a_cache_that_forgets_a_freed_tensor_is_no_error(load):
    module = load(OFFSETS.format(then="weakref.finalize(offsets.untyped_storage(), LENGTHS.pop, key)"))
    assert check(module.fn, module.example_inputs(), backends="eager").findings == ()


def test_a_cache_is_found_for_arguments_that_are_too_large_to_vary(load):
    source = SOURCE.format(weight="WEIGHT * x.mean()", held="None").replace("randn(8, 8)", "randn(2**19 + 8, 8)")
    (finding,) = check(load(source).fn, (torch.randn(1, 8),), backends="eager").findings
    assert "cache by the address of `weight`" in finding.remedy
