"""DDP takes synchronised layers only on GPUs, so these make the strategy's two calls themselves."""

import copy

import pytest
import torch
from timm.layers import SplitBatchNorm2d

from lit_shift._errors import InputError
from lit_shift.training.workarounds.strategy import SafeStrategy
from tests.support import assert_near
from tests.training.support import tiny


@pytest.fixture
def sync(trainer):
    run = trainer(strategy="ddp", devices=2, sync_batchnorm=True)
    SafeStrategy().setup(run, tiny(), "fit")
    return run.strategy._layer_sync


@pytest.mark.parametrize("settings", [{}, {"name": "test_efficientnet", "model_kwargs": {}}])
def test_every_norm_is_called_and_the_model_stays_the_same(sync, settings):
    module, x, called = tiny(**settings), torch.randn(4, 3, 32, 32), []
    plain = copy.deepcopy(module)
    sync.apply(module).double().float()  # which replaces the buffers, as a move to a GPU does
    with pytest.MonkeyPatch.context() as patch:
        forward = torch.nn.SyncBatchNorm.forward
        patch.setattr("torch.nn.SyncBatchNorm.forward", lambda *a: called.append(a) or forward(*a))
        logits = module(x)
    assert_near(logits, plain(x), 1e-4)
    assert len(called) == sum(isinstance(m, torch.nn.BatchNorm2d) for m in plain.modules())
    sync.revert(module)
    assert [*map(type, module.modules())] == [*map(type, plain.modules())]
    torch.testing.assert_close(module.state_dict(), plain.state_dict())


def test_a_norm_that_would_lose_its_forward_is_refused(sync):
    with pytest.raises(InputError, match="0, a SplitBatchNorm2d"):
        sync.apply(torch.nn.Sequential(SplitBatchNorm2d(4)))
