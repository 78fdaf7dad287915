import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lit_shift import swap_head, targets
from lit_shift.wta.model_loss import hashed_cross_entropy
from tests.support import OpLog, assert_near

MODELS = {
    "pooled features": lambda: [nn.Flatten(), nn.Linear(8, 30)],
    "pooled logits": lambda: [nn.Linear(2, 30), nn.AdaptiveAvgPool2d((1, 30)), nn.Flatten()],
    "convolution": lambda: [
        nn.Flatten(),
        nn.Unflatten(1, (8, 1, 1)),
        nn.Conv2d(8, 30, 1),
        nn.Flatten(),
    ],
}


@pytest.mark.parametrize("kind", MODELS)
def test_the_model_runs_once_and_gets_the_loss_of_its_hashed_logits(kind):
    model = swap_head(nn.Sequential(nn.BatchNorm1d(4), *MODELS[kind]()), num_active=6)
    twin, x, y = copy.deepcopy(model), torch.randn(5, 4, 2), torch.arange(5)
    with OpLog() as log:
        losses = hashed_cross_entropy(model, x, y, 0.0)
    with targets(twin, y):
        expected = F.cross_entropy(twin(x), y, reduction="none")
    assert model[0].num_batches_tracked == 1
    assert ("aten::scatter.src" in log.names) == (kind != "pooled features")  # the full logits
    assert_near(losses, expected)
    grads = (
        torch.autograd.grad(z.sum(), m[0].weight)[0] for z, m in ((losses, model), (expected, twin))
    )
    assert_near(*grads)
