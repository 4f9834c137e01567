import pytest

from compilecheck._torch.recompiles import newest_failure
from compilecheck._torch.version import release


@pytest.mark.parametrize(
    ("reason", "subject", "about_kind"),
    [
        ("0/1: tensor 'x' size mismatch at index 2. expected 4, actual 8", "x.size(2)", False),
        ("0/1: tensor 'L['x']' dtype mismatch. expected Float, actual Half", "x", True),
        ("0/1: 28 <= args[0].size()[1] <= 32  # loop  # a.py:8 in f", "args[0].size(1)", False),
        ("0/1: len(parts) == 3", "parts", False),
        ("0/1: G['STEP'] == 3", "STEP", False),
        ("0/1: self._modules['a'].count == 3", "self.a.count", False),
        ("0/1: ___check_obj_id(fn.__code__, 140)", "fn.__code__", False),
        ("0/1: ___check_type_id(config, 9)", "config", True),
    ],
)
def test_a_guards_subject(reason, subject, about_kind):
    guard = newest_failure([reason])
    assert (guard.subject, guard.about_kind) == (subject, about_kind)


def test_the_newest_graphs_guard_is_chosen_and_placed():
    guard = newest_failure(["3/9: a == 1", "3/10: b == 2  # return b  # pkg/m.py:12 in f"])
    assert (guard.text, guard.places) == ("b == 2", (("pkg/m.py", 12),))


@pytest.mark.parametrize("version", ["2.7.0a0+git1234", "2.7.1+rocm6.3", "2.7.0.dev20250101+cu126"])
def test_vendor_versions(version):
    assert release(version) == (2, 7)
