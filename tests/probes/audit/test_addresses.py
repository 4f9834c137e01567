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


def test_a_stale_result_is_not_put_down_to_the_layout(write):
    # The added line makes the offset matter, as a stale entry does when the allocator happens to reuse an address.
    write(
        "stale.py",
        OFFSETS.format(then="").replace(
            "return x.contiguous()", "x = x.contiguous() + x.storage_offset()\n        return x"
        ),
    )
    findings = trace("stale.py:fn", "--backend", "eager")["stale.py:fn"]["findings"]
    assert [finding["rule"] for finding in findings] == ["wrong-result"]


def test_a_cache_that_forgets_a_freed_tensor_is_no_error(load):
    module = load(OFFSETS.format(then="weakref.finalize(offsets.untyped_storage(), LENGTHS.pop, key)"))
    assert check(module.fn, module.example_inputs(), backends="eager").findings == ()


def test_a_cache_is_found_for_arguments_that_are_too_large_to_vary(load):
    source = SOURCE.format(weight="WEIGHT * x.mean()", held="None").replace("randn(8, 8)", "randn(2**19 + 8, 8)")
    (finding,) = check(load(source).fn, (torch.randn(1, 8),), backends="eager").findings
    assert "cache by the address of `weight`" in finding.remedy


KINDS = """
    import torch

    CACHE = dict()
    WEIGHT = torch.randn(4, 8)

    def cached(tensor, make):
        if (key := (tensor.data_ptr(), tensor.shape)) not in CACHE:
            CACHE[key] = make(tensor)
        return CACHE[key]

    @torch.library.custom_op("kinds::{name}", mutates_args=("out",))
    def op(x: torch.Tensor, keys: list[torch.Tensor], out: torch.Tensor) -> None:
        out.copy_({body})

    def call(x, key):
        op(x, [key], out := x.new_empty(x.shape))
        return out

    def fn(x, lengths):
        return {calls}

    def example_inputs():
        return torch.randn(4, 8), torch.tensor([0, 3, 1])
"""
CACHES = {
    "unscaled": ("x * cached(keys[0], lambda w: w / w.norm())", "call(x, x + 1)", "error"),
    "second": ("x * cached(keys[0], torch.clone)", "call(x, WEIGHT) + call(x, x * 2)", "error"),
    "mask": ("x * x[cached(keys[0], lambda m: m.nonzero()[:, 0])].sum(0)", "call(x, (lengths > 0).int())", "error"),
    "total": (
        "torch.cat([part.cumsum(0) for part in x.split(cached(keys[0], lambda ends: ends.diff().tolist()))])",
        "call(x, lengths.cumsum(0))",
        "error",
    ),
    "given": ("x * cached(keys[0], torch.max)", "call(x, lengths)", "warning"),
}


@pytest.mark.parametrize("name", CACHES)
def test_each_kind_of_cache_is_found_and_its_script_fails(write, name):
    body, calls, severity = CACHES[name]
    write("m.py", KINDS.format(name=name, body=body, calls=calls))
    (finding,) = trace("m.py:fn", "--backend", "eager", "--repro", "scripts")["m.py:fn"]["findings"]
    assert (finding["severity"], "cache by the address of `keys[0]`" in finding["remedy"]) == (severity, True)
    assert "AssertionError" in warm.python(finding["repro"]).stderr
