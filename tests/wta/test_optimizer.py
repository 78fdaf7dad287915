import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lit_shift import HashedSGD, WTAHashHead
from tests.support import DEVICE, ROOT, assert_near, clustered, profiled_ops, python, using_backend

RULE = {"lr": 0.2, "momentum": 0.9, "weight_decay": 0.01}


def network(num_active, classes=60):
    return nn.Sequential(nn.Linear(12, 20), WTAHashHead(20, classes, num_active=num_active))


def backward(model, seed, scale=lambda loss: loss):
    generator = torch.Generator(DEVICE).manual_seed(seed)
    x, y = torch.randn(5, 12, generator=generator), torch.randint(60, (5,), generator=generator)
    scale(F.cross_entropy(model(x), y)).backward()


def assert_same(a, b):
    torch.testing.assert_close(a.state_dict(), b.state_dict(), atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize("backend", ["native", "reference"])
@pytest.mark.parametrize("options", [{}, {"nesterov": True}, {"momentum": 0}])
@pytest.mark.parametrize("clip", [None, 0.3])
def test_with_every_row_touched_it_is_sgd(backend, options, clip):
    ours = network(60)
    theirs = copy.deepcopy(ours)
    hashed = HashedSGD(ours, **RULE | options, max_grad_norm=clip)
    plain = torch.optim.SGD(theirs.parameters(), **RULE | options)
    for step in range(4):
        for model, optimizer in ((ours, hashed), (theirs, plain)):
            model.zero_grad()
            with using_backend(backend):
                backward(model, 2 * step)
                backward(model, 2 * step + 1)
            if clip and model is theirs:
                nn.utils.clip_grad_norm_(model.parameters(), clip)
            optimizer.step()
        assert_same(ours, theirs)
    for key, state in plain.state_dict()["state"].items():
        assert_near(hashed.state_dict()["state"][key]["momentum_buffer"], state["momentum_buffer"])
    plain.load_state_dict(hashed.state_dict())
    plain.step()
    hashed.load_state_dict(plain.state_dict())


@pytest.mark.parametrize("backend", ["native", "reference"])
@pytest.mark.parametrize("options", [{}, {"nesterov": True}, {"momentum": 0}, {"weight_decay": 0}])
def test_a_touched_row_has_caught_up_with_sgd_and_does_so_after_resuming(backend, options):
    head = WTAHashHead(20, 60, bias=False, num_active=3)
    dense = nn.Parameter(head.weight.detach().clone())
    hashed, plain = HashedSGD(head, **RULE | options), torch.optim.SGD([dense], **RULE | options)
    for step in range(30):
        with using_backend(backend):
            head.loss(torch.randn(2, 20), torch.randint(60, (2,))).backward()
            grad = head.weight.grad
            dense.grad = grad.clone() if backend == "reference" else grad.factors().dense(dense)
            hashed.step(), plain.step(), hashed.zero_grad()
        touched = dense.grad.any(1)
        assert_near(head.weight[touched], dense[touched])
        if step == 15:
            saved, hashed = hashed.state_dict(), HashedSGD(head)
            hashed.load_state_dict(saved)


def test_untouched_rows_stand_still_and_no_dense_gradient_is_made():
    model = network(3)
    head, optimizer = model[1], HashedSGD(model, **RULE)
    for step in range(3):
        before = head.weight.detach().clone()
        with profiled_ops() as ran:
            backward(model, step)
            touched = head.weight.grad.factors().active.unique()
            optimizer.step()
        assert torch.equal((head.weight != before).any(1).nonzero()[:, 0], touched)
        assert not any("sparse_weight_grad" in name for name in ran)


@pytest.mark.parametrize("reader", ["norm", "value", "scaler", "penalty", "data", "division"])
def test_whatever_reads_the_gradient_sees_the_dense_one(reader):
    """The reference back end always makes dense gradients."""
    models = [network(6)]
    models.append(copy.deepcopy(models[0]))
    for model, backend in zip(models, ("native", "reference"), strict=True):
        optimizer = HashedSGD(model, **RULE)
        scaler = torch.amp.GradScaler(DEVICE, enabled=reader == "scaler")
        for step in range(3):
            optimizer.zero_grad(set_to_none=step != 1)
            with using_backend(backend):
                backward(model, step, scaler.scale)
            if reader == "norm":
                nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            elif reader == "value":
                nn.utils.clip_grad_value_(model.parameters(), 0.01)
            elif reader == "data":
                model[1].weight.grad.data = torch.ones(60, 20)
            elif reader == "division":
                model[1].weight.grad.data /= 3
            elif reader == "penalty":
                model[1].weight.square().sum().backward()
            scaler.step(optimizer)
            scaler.update()
    assert_same(*models)


def test_a_scaler_skips_the_step_of_a_gradient_that_is_not_finite():
    head, x = WTAHashHead(20, 60, bias=False, num_active=6), torch.randn(3, 20)
    optimizer, before = HashedSGD(head, **RULE), head.weight.detach().clone()
    scaler = torch.amp.GradScaler(DEVICE)
    scaler.scale(F.cross_entropy(head(x), torch.arange(3)) * 1e38).backward()
    scaler.step(optimizer)
    scaler.update()
    assert torch.equal(head.weight, before) and scaler.get_scale() == 2**15


def test_zero_grad_and_autograd_grad_leave_nothing_pending():
    model = network(6)
    optimizer, before = HashedSGD(model, **RULE), copy.deepcopy(model)
    backward(model, 0)
    model.zero_grad()
    x = torch.randn(2, 20, requires_grad=True)
    torch.autograd.grad(model[1].loss(x, torch.arange(2)), x)
    optimizer.step()
    assert_same(model, before)


def test_a_tied_weight_gets_ordinary_sgd():
    ours = nn.Sequential(nn.Embedding(60, 20), WTAHashHead(20, 60, num_active=4))
    ours[1].weight = ours[0].weight
    theirs, y = copy.deepcopy(ours), torch.arange(3)
    optimizers = HashedSGD(ours, **RULE), torch.optim.SGD(theirs.parameters(), **RULE)
    for model, optimizer in zip((ours, theirs), optimizers, strict=True):
        model[1].loss(model[0](y + 9), y).backward()
        optimizer.step()
    assert_same(ours, theirs)


def test_groups_and_schedulers_apply_and_a_copy_is_not_owned():
    model = network(6)
    groups = [{"params": model[0].parameters()}, {"params": model[1].parameters(), "lr": 0}]
    optimizer, before = HashedSGD(model, **RULE, params=groups), copy.deepcopy(model)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    for each in (model, before):
        backward(each, 0)
    optimizer.step()
    scheduler.step()
    assert type(before[1].weight.grad) is torch.Tensor
    assert torch.equal(model[1].weight, before[1].weight)
    assert not torch.equal(model[0].weight, before[0].weight)
    with pytest.raises(TypeError, match="takes the model"):
        HashedSGD(model.parameters())


@pytest.mark.parametrize("scoring", ["lookup", "votes"])
def test_it_rehashes_the_touched_rows_alone(scoring):
    layer, x, y = clustered(rows=4)
    head = WTAHashHead.from_linear(layer, num_active=4, rehash_every=1, scoring=scoring)
    optimizer = HashedSGD(head, 10)
    head.loss(x, y).backward()
    optimizer.step()
    index, weight = head.selector.index, head.weight.detach()
    assert 4 <= index.dirty.sum() <= 16 and index.staleness(weight) > 0
    head.loss(x, y).backward()
    assert index.partial_rehashes == 1 and index.staleness(weight) == 0
    weight.neg_()
    optimizer.step()
    head.loss(x, y)
    assert index.partial_rehashes == 0 and index.staleness(weight) == 0


MAKERS = {
    "HashedSGD": lambda head: HashedSGD(head, 0.5, 0.9),
    "AdamW": lambda head: torch.optim.AdamW(head.parameters(), 0.02, fused=True),
    "Adagrad": lambda head: torch.optim.Adagrad(head.parameters(), 0.1),
}


@pytest.mark.parametrize("maker", MAKERS)
@pytest.mark.parametrize("scoring", ["lookup", "votes"])
def test_it_learns_with_any_optimizer(maker, scoring):
    _, x, y = clustered(rows=3000)
    head = WTAHashHead(64, 300, num_active=12, scoring=scoring)
    optimizer = MAKERS[maker](head)
    for rows in torch.arange(2500).repeat(2).split(60):
        head.loss(x[rows], y[rows]).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert (head.eval()(x[2500:]).argmax(1) == y[2500:]).float().mean() > 0.97


@pytest.mark.slow
@pytest.mark.cpu_kernels
def test_two_processes_match_one(tmp_path):
    result = python(ROOT / "tests/wta/two_processes.py", tmp_path)
    assert result.returncode == 0, result.stderr
    first, second, alone = (torch.load(tmp_path / name) for name in ("0", "1", "alone"))
    assert len(first) == 10
    for case, state in first.items():
        for key in state:
            assert torch.equal(state[key], second[case][key]), (case, key)
            assert_near(state[key], alone[case][key])


def test_pickles_find_the_optimizer_where_the_first_release_had_it():
    assert pickle.loads(b"clit_shift.wta.optimizer\nHashedSGD\n.") is HashedSGD
