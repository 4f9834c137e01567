"""An op that keeps a cache by address is judged the same way whichever addresses the allocator hands out."""

import pytest
import torch

from compilecheck import check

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
