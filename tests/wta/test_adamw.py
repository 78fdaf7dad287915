import copy
import io

import pytest
import torch
from torch import nn

from lit_shift import HashedAdamW, WTAHashHead
from tests.support import DEVICE, profiled_ops, using_backend

RULE = {"lr": 0.02, "betas": (0.8, 0.99), "eps": 1e-4, "weight_decay": 0.5}


def network(num_active):
    return nn.Sequential(nn.Linear(12, 20), WTAHashHead(20, 60, num_active=num_active))


def train(model, optimizer, steps, clip=None):
    for step in steps:
        generator, dtype = torch.Generator(DEVICE).manual_seed(step), model[1].weight.dtype
        x, y = torch.randn(5, 12, generator=generator), torch.randint(60, (5,), generator=generator)
        optimizer.zero_grad()
        model[1].loss(model[0](x.to(dtype)), y).backward()
        if clip:
            nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.step()


@pytest.mark.parametrize("backend", ["native", "reference"])
@pytest.mark.parametrize("clip", [None, 0.3])
def test_with_every_row_touched_it_is_adamw_and_they_load_each_others_state(backend, clip):
    ours = network(60)
    theirs = copy.deepcopy(ours)
    hashed = HashedAdamW(ours, **RULE, max_grad_norm=clip)
    plain = torch.optim.AdamW(theirs.parameters(), **RULE)
    for steps in (range(3), range(3, 6), range(6, 8)):
        with using_backend(backend):
            train(ours, hashed, steps)
            train(theirs, plain, steps, clip)
        torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), atol=2e-5, rtol=1e-4)
        states = copy.deepcopy([hashed.state_dict(), plain.state_dict()])
        plain.load_state_dict(states[0])
        hashed.load_state_dict(states[1])


def test_untouched_rows_stand_still_and_no_dense_gradient_is_made():
    model = network(3)
    head, optimizer = model[1], HashedAdamW(model, **RULE)
    for step in range(3):
        before = head.weight.detach().clone()
        with profiled_ops() as ran:
            train(model, optimizer, [step])
        moved = (head.weight != before).any(1)
        assert 3 <= moved.sum() <= 15
        assert torch.equal(moved, optimizer.state[head.weight]["last_steps"] == step + 1)
        assert not any("sparse_weight_grad" in name for name in ran)


@pytest.mark.parametrize("gap", [2, 5, 60])
def test_a_skipped_row_catches_up_with_adamw(gap):
    ours = WTAHashHead(8, 4, bias=False, num_active=2)
    theirs, rule = copy.deepcopy(ours), {"lr": 0.01, "weight_decay": 0.05}
    optimizers = HashedAdamW(ours, **rule), torch.optim.AdamW(theirs.parameters(), **rule)
    for step in range(300 + gap):
        if step == 300:
            start = ours.weight.detach().clone()
        grad = torch.randn(4, 8) * (step < 300 or step == 299 + gap)
        for head, optimizer in zip((ours, theirs), optimizers, strict=True):
            head.weight.grad = grad.clone()
            optimizer.step()
    assert (ours.weight - theirs.weight).norm() < 0.05 * (theirs.weight - start).norm()
    for name in ("exp_avg", "exp_avg_sq"):
        torch.testing.assert_close(*(next(iter(o.state.values()))[name] for o in optimizers))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_resumed_run_equals_an_unbroken_one(dtype):
    model = network(6).to(dtype)
    optimizer = HashedAdamW(model, **RULE)
    train(model, optimizer, range(2))
    for counts in map(optimizer.state[model[1].weight].get, ("step", "last_steps")):
        counts += 1001  # more than bfloat16 can count
    torch.save(optimizer.state_dict(), file := io.BytesIO())
    resumed = copy.deepcopy(model)
    other = HashedAdamW(resumed)
    other.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    model[1].rehash()
    train(model, optimizer, range(2, 5))
    train(resumed, other, range(2, 5))
    torch.testing.assert_close(model.state_dict(), resumed.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"amsgrad": True}, "none of amsgrad"),
        ({"betas": (0.9, 1)}, "betas must be"),
        ({"eps": -1}, "eps must be"),
    ],
)
def test_wrong_options_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        HashedAdamW(network(3), **options)
    with pytest.raises(TypeError, match="HashedAdamW takes the model"):
        HashedAdamW(network(3).parameters())
