"""The references use nothing that Apple's MPS is known to lack. The CPU stands in for it."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from lit_shift import CosineHashHead, HashedAdamW, HashedSGD, WTAHashHead
from lit_shift.functional import widest
from lit_shift.wta.selection.diagnostics import diagnose

pytestmark = pytest.mark.cpu_kernels


class AsOnMps(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        assert func.overloadpacket is not torch.ops.aten.take
        result = func(*args, **(kwargs or {}))
        assert all(getattr(t, "dtype", None) != torch.float64 for t in tree_leaves(result)), func
        return result


@pytest.mark.parametrize("optimizer", [HashedAdamW, HashedSGD])
@pytest.mark.parametrize("kind", [WTAHashHead, CosineHashHead])
@pytest.mark.parametrize("settings", [{}, {"num_sampled": 0}, {"scoring": "votes"}])
def test_a_head_trains_and_searches(monkeypatch, optimizer, kind, settings):
    monkeypatch.setenv("LIT_SHIFT_BACKEND", "reference")
    monkeypatch.setattr(widest, "WITHOUT_FLOAT64", {"cpu"})
    head, x, y = kind(32, 300, num_active=16, **settings), torch.randn(4, 32), torch.arange(4)
    before, stepper = head.weight.detach().clone(), optimizer(head)
    head.selector.register_hook(lambda *step: diagnose(head.selector, *step))
    with AsOnMps():
        head.loss(x, y).backward()
        stepper.step()
        head.topk(x, 2)
    assert (head.weight[y] != before[y]).any(1).all()
