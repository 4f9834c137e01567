import json
import random

import pytest
import torch
from torch import nn

import compilecheck
from compilecheck import UsageError, check

CHEAP = ["eager", "aot_eager"]
CACHE = torch.zeros(3)


def noisy(x):
    print("a break")
    return x + 1


def test_the_report_reads_as_text_json_and_a_truth_value():
    report = check(noisy, torch.ones(2))
    assert not report
    assert report.exit_status == 1
    assert "error[side-effect]" in str(report)
    assert json.loads(report.to_json())["results"][0]["findings"][0]["rule"] == "side-effect"
    assert any("fresh process" in gap.reason for gap in report.result.not_checked)


def test_ignored_rules_do_not_count():
    report = check(noisy, torch.ones(2), ignore=["side-effect"])
    assert (report.passed, report.findings) == (True, ())
    assert report.result.backends["eager"].status == "fail"


@pytest.mark.parametrize("breaks", [False, True])
def test_the_callers_tensors_and_generators_are_left_alone(breaks):
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Dropout())
    model[0].weight.grad = torch.ones(3, 3)

    def fn(x, *, gain):
        if breaks:
            print("a break")
        CACHE.add_(1)
        return model(x.mul_(gain))

    x = torch.randn(4, 3)
    tensors = [x, CACHE, model[0].weight.grad, *model.state_dict().values()]
    before = [tensor.clone() for tensor in tensors]
    torch_state, python_state = torch.get_rng_state(), random.getstate()

    assert check(fn, (x,), {"gain": 2}, backends=CHEAP).passed is not breaks

    assert all(map(torch.equal, tensors, before))
    assert model[0].weight.grad is tensors[2]
    assert model[0].bias.grad is None
    assert torch.equal(torch.get_rng_state(), torch_state)
    assert random.getstate() == python_state


def test_the_callers_compiled_code_is_left_alone():
    graphs = []

    def backend(graph, inputs):
        graphs.append(inputs)
        return graph

    def fn(x):
        return x.sin()

    compiled = torch.compile(fn, backend=backend)
    compiled(torch.ones(2))
    report = check(compiled, (torch.ones(5),), more_calls=[(torch.ones(6),)], backends=CHEAP)
    compiled(torch.ones(2))

    assert report.passed
    assert "already wrapped" in report.result.notes[0]
    assert len(graphs) == 1
    assert len(torch._dynamo.eval_frame._debug_get_cache_entry_list(fn.__code__)) == 1


def test_shapes_seen_while_checking_do_not_make_later_compiles_dynamic():
    graphs = []

    def fn(x):
        return x.cos()

    check(fn, (torch.ones(5),), more_calls=[(torch.ones(6),)], backends="eager")
    torch.compile(fn, backend=lambda graph, inputs: graphs.append(inputs) or graph)(torch.ones(7))
    assert [type(value) for value in graphs[0]] == [torch.Tensor]


def test_an_exception_is_reported_not_raised():
    report = check(lambda x: x @ x, (torch.ones(2, 3),))
    assert (report.result.outcome, report.findings) == ("target-error", ())
    assert "RuntimeError" in report.result.problem.message


def test_a_hook_that_torch_has_lost_is_no_pass(monkeypatch):
    from torch._dynamo.output_graph import OutputGraph

    monkeypatch.delattr(OutputGraph, "call_user_compiler")
    assert check(lambda x: x + 1, (torch.ones(2),)).result.outcome == "internal-error"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"backends": ["inductr"]}, "Did you mean `inductor`"),
        ({"backends": []}, "no backend"),
        ({"ignore": ["locks"]}, "Did you mean `lock`"),
        ({"mode": "reduce-overhead", "backends": "eager"}, "applies to the inductor backend"),
        ({"dynamic": "no"}, "True, False or None"),
        ({"kwargs": [1]}, "must be a dict"),
        ({"args": {1}}, "must come in a tuple"),
    ],
)
def test_wrong_arguments(options, message):
    with pytest.raises(UsageError, match=message):
        check(noisy, **options)


def test_classes():
    class Double(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 2)
        backward = staticmethod(lambda ctx, grad: grad * 2)

    assert check(Double, torch.ones(2), backends="eager").passed
    with pytest.raises(UsageError, match="pass an instance"):
        check(nn.ReLU, torch.ones(2))


def test_a_frame_that_an_earlier_compile_gave_up_on_gets_only_its_causes():
    def fn(x):
        for _ in range(2):
            print("a break")
        return x + 1

    torch.compile(fn, backend="eager")(torch.ones(2))
    assert [finding.rule for finding in check(fn, torch.ones(2)).findings] == ["side-effect"]


def test_every_public_name_exists():
    assert all(getattr(compilecheck, name) for name in compilecheck.__all__)
    assert not hasattr(compilecheck, "chek")
