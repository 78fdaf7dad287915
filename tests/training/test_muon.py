import copy

import pytest
import torch
from timm.optim import Muon
from torch import nn

from lit_shift.training.muon import GroupedMuon
from tests.training.support import tiny

SETTINGS = {"lr": 0.05, "momentum": 0.9, "weight_decay": 0.3}


def run(optimizer, parameters, grads):
    for step in grads:
        for parameter, grad in zip(parameters, step, strict=True):
            parameter.grad = grad.clone()
        optimizer.step()


@pytest.mark.parametrize(("inputs", "outputs", "size"), [(12, 48, 1), (48, 12, 1), (6, 12, 3)])
def test_each_group_moves_as_a_matrix_of_its_own_does_in_timm(inputs, outputs, size):
    convs = [nn.Conv2d(inputs, outputs, size, groups=3, bias=False) for _ in range(2)]
    weights = [conv.weight for conv in convs]
    before = torch.cat(weights).detach()
    parts = [nn.Parameter(part.flatten(1).clone()) for part in before.chunk(6)]
    grads = torch.randn(3, *before.shape)
    run(GroupedMuon(nn.Sequential(*convs), **SETTINGS), weights, [g.chunk(2) for g in grads])
    run(Muon(parts, **SETTINGS, nesterov=True), parts, [g.flatten(1).chunk(6) for g in grads])
    ours, expected = (torch.cat(each).view_as(before) - before for each in (weights, parts))
    assert (ours - expected).norm() < 0.05 * expected.norm()  # timm's iteration is in bfloat16


def test_vectors_and_depthwise_filters_take_adamw_and_frozen_weights_stay():
    model = nn.Sequential(nn.Conv2d(4, 4, 3, groups=4), nn.Linear(4, 4).requires_grad_(False))
    twin = copy.deepcopy(model)
    ours, theirs = ([*own[0].parameters()] for own in (model, twin))
    groups = [{"params": theirs[:1], "weight_decay": 0.3}, {"params": theirs[1:]}]
    grads = [[torch.randn_like(p) for p in ours] for _ in range(3)]
    run(GroupedMuon(model, **SETTINGS), ours, grads)
    run(torch.optim.AdamW(groups, 0.05, (0.9, 0.95), 1e-7, weight_decay=0), theirs, grads)
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


def test_a_vanishing_momentum_counts_as_zero_and_nan_is_kept():
    layers = [nn.Linear(4, 4, bias=False) for _ in range(2)]
    weights = [nn.init.zeros_(layer.weight) for layer in layers]
    grads = torch.randn(2, 4, 4)
    grads[0, 0], grads[1, 0] = 1e-20, torch.nan
    run(GroupedMuon(nn.Sequential(*layers), **SETTINGS), weights, [grads])
    assert not weights[0][0].any()
    assert weights[0][1:].all()
    assert weights[1].isnan().all()


@pytest.mark.parametrize("precision", ["bf16-mixed", "bf16-true"])
def test_a_classifier_learns_with_it(trainer, data, precision):
    fit = trainer(max_epochs=8, precision=precision)
    fit.fit(tiny(optimizer="grouped_muon", lr=0.02), data)
    assert isinstance(fit.optimizers[0], GroupedMuon)
    assert fit.callback_metrics["train/top1"] > 0.9
