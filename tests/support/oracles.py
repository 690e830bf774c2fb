"""Checks of a float32 log-loss or soft mean, and of its gradients, against the formulas in float64."""

import torch

from fastgman.method import aggregates, formulas

from .common import assert_near


def _with_gradients(op, tensors, *settings):
    leaves = [tensor.detach().requires_grad_() for tensor in tensors]
    result = op(*leaves, *settings)
    upstream = torch.arange(1, result.numel() + 1).to(result).view(result.shape)
    return result, *torch.autograd.grad(result, leaves, upstream)


def check_log_loss(op, logits, real, epsilon):
    losses, gradient = _with_gradients(op, [logits], real, epsilon)
    wanted_losses, wanted_gradient = _with_gradients(formulas.log_loss, [logits.cpu().double()], real, epsilon)
    assert losses.dtype == torch.float32
    assert_near(losses, wanted_losses, 1e-5, "losses", floor=1e-37)
    precision = torch.finfo(logits.dtype)
    assert_near(gradient, wanted_gradient, max(2e-5, precision.eps), "gradient", floor=precision.tiny)


def check_soft_mean(op, values, lam, kind):
    lam = torch.tensor(lam, dtype=torch.float32, device=values.device)
    mean, by_values, by_lam = _with_gradients(op, [values, lam], kind)
    wanted = _with_gradients(aggregates.soft_mean, [values.cpu().double(), lam.cpu().double()], kind)
    assert_near(mean, wanted[0], 2e-5, "mean")
    assert_near(by_values, wanted[1], 1e-4, "gradient by the values")
    # A weight below float32's range is 0, and with it its share of λ's gradient.
    assert_near(by_lam, wanted[2], 1e-4, "gradient by λ", floor=1e-24)
