import pytest
import timm.optim
import torch
from torch import nn

from lit_shift.training.optimizers import regroup


@pytest.mark.parametrize(("before", "now"), [(0.0, 0.1), (0.1, 0.0), (0.1, 0.2)])
@pytest.mark.parametrize(("name", "key"), [("momentum", "momentum_buffer"), ("adamw", "exp_avg")])
def test_each_parameter_keeps_its_state_when_decay_changes(name, key, before, now):
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 3))
    old, new = (timm.optim.create_optimizer_v2(model, name, 0.1, decay) for decay in (before, now))
    model(torch.randn(4, 3)).square().mean().backward()
    old.step()
    regroup(model, stored := old.state_dict(), before, now)
    new.load_state_dict(stored)
    for parameter in model.parameters():
        assert torch.equal(old.state[parameter][key], new.state[parameter][key])
