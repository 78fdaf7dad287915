"""Trains under DDP on two processes, and alone on their batches together."""

import sys
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from lit_shift import HashedAdamW, HashedSGD, WTAHashHead, targets


def draw_by_features(head, x, count, forced):
    """Draws follow from the rank and the count of calls. These depend on neither."""
    keys = (x.detach().float() @ head.weight.detach().T).scatter(1, forced, torch.inf)
    classes = keys.topk(count).indices.sort().values
    return classes, (classes != forced) * (classes % 3.0)


def train(case, rank):
    """Ranks get batches of 3 and 5; at step 2 the head of the second one computes exactly."""
    torch.manual_seed(rank or 0)
    head = WTAHashHead(32, 200, num_active=6)
    head._draw = partial(draw_by_features, head)
    model = head if case == "bare head" else nn.Sequential(nn.Linear(32, 32), head)
    exchanges = rank is not None and case in ("factors", "bare head", "HashedAdamW")
    group = dist.group.WORLD if exchanges else None
    if case == "AdamW":
        optimizer = torch.optim.AdamW(model.parameters(), eps=1e-3)
    elif case == "HashedAdamW":
        optimizer = HashedAdamW(model, eps=1e-3, max_grad_norm=3, process_group=group)
    else:
        optimizer = HashedSGD(model, 0.1, 0.9, 0.01, max_grad_norm=3, process_group=group)
    wrapped = model if rank is None else DistributedDataParallel(model)
    torch.manual_seed(9)
    for step in range(4):
        for _ in range(2):
            shares = torch.randn(8, 32).split([3, 5]), torch.randint(200, (8,)).split([3, 5])
            for own, (x, y) in enumerate(zip(*shares, strict=True)):
                if rank in (own, None):
                    head.train((step, own) != (2, 1))
                    with targets(model, y):
                        (F.cross_entropy(wrapped(x), y) / (2 if rank is None else 1)).backward()
        if exchanges and step == 0:
            with pytest.raises(RuntimeError, match="max_grad_norm"):
                nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
    return model.state_dict()


def train_the_head_alone(rank):
    """An optimizer that is given only the head cannot keep its weight from DDP."""
    for whole_model in (True, False):
        torch.manual_seed(rank)
        model = nn.Sequential(nn.Linear(32, 32), head := WTAHashHead(32, 200, num_active=6))
        optimizer = HashedSGD(
            model if whole_model else head, params=head.parameters(), process_group=dist.group.WORLD
        )
        wrapped, y = DistributedDataParallel(model), torch.randint(200, (3,))
        with targets(model, y):
            loss = F.cross_entropy(wrapped(torch.randn(3, 32)), y)
        if whole_model:
            loss.backward()
            optimizer.step()
            dist.broadcast(first := head.weight.detach().clone(), 0)
            assert torch.equal(first, head.weight)
        else:
            with pytest.raises(RuntimeError, match="the very module that DDP wraps"):
                loss.backward()


def check_that_ranks_draw_apart():
    torch.manual_seed(0)
    classes = WTAHashHead(32, 200, num_active=20).active_logits(torch.randn(3, 32)).classes
    dist.all_gather(both := [torch.empty_like(classes) for _ in range(2)], classes)
    assert not torch.equal(*both)


def run(rank, folder):
    if rank is not None:
        dist.init_process_group("gloo", (folder / "store").as_uri(), world_size=2, rank=rank)
    cases = {
        case: train(case, rank)
        for case in ("factors", "bare head", "dense", "AdamW", "HashedAdamW")
    }
    torch.save(cases, folder / ("alone" if rank is None else str(rank)))
    if rank is not None:
        train_the_head_alone(rank)
        check_that_ranks_draw_apart()
        dist.destroy_process_group()


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.multiprocessing.start_processes(run, (Path(sys.argv[1]),), 2, start_method="fork")
    run(None, Path(sys.argv[1]))
