"""Heads and optimizers that `torch.save` pickled whole, at the commits that name the files."""

import copy
import pickle
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from lit_shift import WTAHashHead, targets
from tests.support import assert_near

pytestmark = pytest.mark.cpu_kernels


@pytest.mark.parametrize("commit", ["435dc9a", "34443a4"])
def test_a_released_pickle_gives_its_answers_and_trains_on(commit):
    saved = torch.load(Path(__file__).with_name("pickles") / f"{commit}.pt", weights_only=False)
    (head,), (conv,), x, y = saved["linear"], saved["conv"], saved["x"], torch.arange(3)
    assert saved["settings"].items() <= head.settings.items() and head.samples_seen == 3
    values, classes = head.topk(x, 2)
    assert torch.equal(classes, saved["topk"][1])
    assert_near(values, saved["topk"][0])

    before = copy.deepcopy(head.state_dict())
    head.loss(x, y).backward()
    saved["optimizer"].step()
    assert not torch.equal(head.weight, before["weight"])
    head.load_state_dict(before)
    assert torch.equal(head.topk(x, 2)[1], classes)

    with targets(conv, y):
        F.cross_entropy(conv(x[..., None, None]).flatten(1), y).backward()
    assert conv.samples_seen == 3 and conv.weight.grad.any()


def test_the_hooks_that_34443a4_put_on_a_hugging_face_model_keep_its_loss_exact():
    class Model(torch.nn.Sequential):
        def forward(self, x, labels=None):
            return self[0](x)

    hook = pickle.loads(b"clit_shift.wta.hugging_face\n_mark\n.")
    model, x = Model(WTAHashHead(8, 12, num_active=2, exact_eval=False)).eval(), torch.randn(3, 8)
    model.register_forward_pre_hook(partial(hook, 1, True), with_kwargs=True)
    model.register_forward_hook(partial(hook, 1, False), with_kwargs=True)
    exact = model[0].to_linear()(x)
    assert torch.equal(model(x, labels=torch.arange(3)), exact)
    assert not torch.equal(model(x), exact)


def test_a_copy_takes_no_labels_hooks_or_indexes_along():
    head, x, y, calls = WTAHashHead(8, 12, num_active=4), torch.randn(3, 8), torch.arange(3), []
    with targets(head, y), head.register_step_hook(lambda *_: calls.append(None)):
        head(x)
        for other in (copy.deepcopy(head), pickle.loads(pickle.dumps(head))):
            assert other.target_scope.targets is None and other.indexes.training is None
            other.loss(x, y)
    assert len(calls) == 1
