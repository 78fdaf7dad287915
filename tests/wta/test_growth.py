"""`add_classes`."""

import copy
import io

import pytest
import torch
from lightning.pytorch import Trainer
from torch import nn

from lit_shift import HashedAdamW, HashedSGD, WTAHashHead, swap_head
from lit_shift.data import FeatureDataModule
from lit_shift.inference import Predictor
from lit_shift.training import Classifier
from tests.samples import write_features

OPTIMIZERS = {
    "HashedSGD": lambda head: HashedSGD(head, 0.1, 0.9),
    "HashedAdamW": HashedAdamW,
    "SGD": lambda head: torch.optim.SGD(head.parameters(), 0.1, 0.9),
    "AdamW": lambda head: torch.optim.AdamW(head.parameters(), fused=True),
    "Adafactor": lambda head: torch.optim.Adafactor(head.parameters()),
}


def step(head, optimizer):
    loss = head.loss(torch.randn(4, 32), torch.arange(-4, 0) + head.num_classes)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_old_rows_and_their_state_stay_and_new_ones_train(name):
    head = WTAHashHead(32, 200, num_active=16)
    optimizer = OPTIMIZERS[name](head)
    graphs = [step(head, optimizer) for _ in range(3)]
    before = copy.deepcopy([head.state_dict(), *optimizer.state_dict()["state"].values()])
    assert head.add_classes(5, optimizer).tolist() == [200, 201, 202, 203, 204]
    after = [head.state_dict(), *optimizer.state_dict()["state"].values()]
    for old, new in zip(before, after, strict=True):
        for key, value in old.items():
            is_rows = torch.is_tensor(value) and value.shape[:1] == (200,)
            torch.testing.assert_close(
                new[key][:200] if is_rows else new[key], value, rtol=0, atol=0
            )
            assert not is_rows or len(new[key]) == 205
    added = head.weight[201:].clone()
    graphs.append(step(head, optimizer))
    assert (head.weight[201:] != added).any(1).all() and head.out_features == 205
    if name.startswith("Hashed"):
        assert optimizer.heads == {head.weight: head} and head.weight.grad is None


def test_a_new_row_gets_no_decay_for_the_steps_before_it():
    head = WTAHashHead(32, 200, num_active=16)
    optimizer = HashedAdamW(head)
    for _ in range(3):
        step(head, optimizer)
    head.add_classes(2)
    assert optimizer.state[head.weight]["last_steps"][200:].tolist() == [3, 3]


@pytest.mark.parametrize("name", ["HashedSGD", "SGD"])
def test_a_pending_gradient_is_kept(name):
    head = WTAHashHead(32, 200, num_active=16)
    heads = [head, copy.deepcopy(head)]
    x, y = torch.randn(4, 32), torch.arange(4)
    for each in heads:
        optimizer = OPTIMIZERS[name](each)
        each.loss(x, y).backward()
        if each is head:
            head.add_classes(3, optimizer)
        optimizer.step()
    assert torch.equal(head.weight[:200], heads[1].weight)


def test_given_rows_are_found_at_once_and_the_grown_head_loads():
    head, x = WTAHashHead(64, 300, num_active=16), torch.randn(3, 64)
    nn.init.constant_(head.bias, -9)
    head.bias.data[:200] = -torch.inf
    ranks = head(x).argsort(stable=True)
    head.topk(x, 1)
    with torch.inference_mode():
        added = head.add_classes(x[:2].double() / 8), head.add_classes(x[2] / 8)
    new = torch.cat(added)
    assert torch.equal(head.topk(x, 1)[1][:, 0], new) and (head.bias[new] == -9).all()
    assert torch.equal(head(x)[:, :300].argsort(stable=True), ranks)
    head.loss(x, new).backward()
    torch.save(head, file := io.BytesIO())
    fresh = WTAHashHead(64, 303, num_active=16)
    fresh.load_state_dict(head.state_dict())
    for loaded in (fresh, torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        torch.testing.assert_close(loaded.topk(x, 5), head.topk(x, 5), rtol=0, atol=0)


def test_a_small_head_starts_to_hash_and_a_convolution_grows():
    head = WTAHashHead(32, 10, bias=False)
    head.add_classes(40_000, optimizer := HashedSGD(head))
    assert head.settings == WTAHashHead(32, 40_010).settings and head.weight in optimizer.heads
    conv = swap_head(nn.Conv2d(8, 5, 1))
    conv.add_classes(torch.ones(2, 8))
    assert conv(torch.randn(1, 8, 2, 2)).size(1) == conv.out_channels == 7


@pytest.mark.parametrize("name", ["SGD", "AdamW"])
@pytest.mark.parametrize("frozen", [False, True])
def test_an_optimizer_that_was_left_behind_raises(name, frozen):
    head = WTAHashHead(32, 200, num_active=16)
    step(head, optimizer := OPTIMIZERS[name](head))
    head.requires_grad_(not frozen).add_classes(1), head.add_classes(1)
    assert head.weight.requires_grad != frozen
    head.requires_grad_()
    with pytest.raises(RuntimeError, match="Give add_classes the optimizer"):
        step(head, optimizer)
    assert step(head, OPTIMIZERS[name](head)).isfinite()


def test_bad_arguments_change_nothing():
    head = WTAHashHead(32, 200)
    weight, optimizer = head.weight, torch.optim.LBFGS(head.parameters(), max_iter=1)
    optimizer.step(lambda: step(head, torch.optim.SGD(head.parameters())))
    for arguments, cause in [
        ((-1,), "from 0 to"),
        ((2.0,), "must be an integer"),
        ((torch.ones(2, 31),), r"shape \[count, 32\]"),
        ((torch.ones(0, 32).mean(0),), "finite"),
        ((1, torch.optim.SGD(nn.Linear(2, 2).parameters())), "none of the head's"),
        ((1, optimizer), "cannot extend the state 'd' of LBFGS"),
    ]:
        with pytest.raises(ValueError, match=cause):
            head.add_classes(*arguments)
    assert head.weight is weight and head.out_features == 200


@pytest.mark.cpu_kernels
def test_a_classifier_takes_the_new_classes_and_saves_them(tmp_path):
    module = Classifier("softmax_layer", 20, {"in_features": 32}, head={"num_active": 8})
    module.model.fc.add_classes(4)
    data = FeatureDataModule(write_features(tmp_path / "data", classes=24), loader="torch")
    trainer = Trainer(max_epochs=1, accelerator="cpu", logger=False, enable_checkpointing=False)
    trainer.fit(module, data)
    module.model.fc.add_classes(1)
    trainer.save_checkpoint(path := tmp_path / "grown.ckpt")
    x = torch.randn(4, 32)
    torch.testing.assert_close(Classifier.load_from_checkpoint(path)(x), module(x))
    torch.testing.assert_close(Predictor(path).probabilities(x), module(x)[:, :24].softmax(1))
