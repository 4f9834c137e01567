import rownorm
import torch


def test_center():
    x = torch.randn(4, 8)
    torch.testing.assert_close(rownorm.center(x), x - x.mean(-1, keepdim=True))


def test_gradient():
    x = torch.randn(4, 8, requires_grad=True)
    rownorm.Center.apply(x).sum().backward()
    torch.testing.assert_close(x.grad, torch.zeros(4, 8))
