"""Heads and optimizers that `torch.save` pickled whole, at the commits that name the files."""

import copy
import pickle
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from lit_shift import WTAHashHead, targets
from tests.support import assert_near

pytestmark = pytest.mark.cpu_kernels


def load(commit):
    return torch.load(Path(__file__).with_name("pickles") / f"{commit}.pt", weights_only=False)


@pytest.mark.parametrize("commit", ["435dc9a", "34443a4", "dc8c57b"])
def test_a_released_pickle_gives_its_answers_and_trains_on(commit):
    saved = load(commit)
    (head,), (conv,), x, y = saved["linear"], saved["conv"], saved["x"], torch.arange(3)
    assert saved["settings"].items() <= head.settings.items() and head.samples_seen == 3
    values, classes = head.topk(x, 2)
    then, logits = saved["topk"], head.to_linear()(x)  # that search missed some classes
    assert_near(logits.gather(1, then[1]), then[0])
    torch.testing.assert_close((values, classes), tuple(logits.topk(2)))

    before = copy.deepcopy(head.state_dict())
    head.loss(x, y).backward()
    saved["optimizer"].step()
    assert not torch.equal(head.weight, before["weight"])
    head.load_state_dict(before)
    assert torch.equal(head.topk(x, 2)[1], classes)

    F.cross_entropy(conv(x[..., None, None]).flatten(1), y).backward()
    assert conv.samples_seen == 3 and conv.weight.grad.any()


def test_a_released_cosine_head_and_a_language_model_with_a_wrapped_forward():
    saved, y = load("dc8c57b"), torch.arange(3)
    (head,), x = saved["cosine"], saved["x"]
    assert (
        head.settings.items() >= saved["cosine_settings"].items()
        and saved["cosine_optimizer"].state[head.weight]
    )
    assert_near(head.eval()(x), saved["cosines"])
    for model in (saved["language"], pickle.loads(pickle.dumps(saved["language"]))):
        before = model.lm_head.samples_seen
        model(y, labels=y)[0].backward()
        assert model.lm_head.samples_seen == before + 3 and model.lm_head.weight.grad.any()
        replica = model._replicate_for_data_parallel()
        assert replica.forward.__self__ is replica


def test_a_copy_takes_no_labels_hooks_or_indexes_along():
    head, x, y, calls = WTAHashHead(8, 12, num_active=4), torch.randn(3, 8), torch.arange(3), []
    with targets(head, y), head.selector.register_hook(lambda *_: calls.append(None)):
        head.loss(x, y)
        for other in (copy.deepcopy(head), pickle.loads(pickle.dumps(head))):
            assert other.labels_for is None and other.selector.index is None
            other.loss(x, y)
    assert len(calls) == 1
