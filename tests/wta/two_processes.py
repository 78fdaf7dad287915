"""Trains under DDP on two processes, and alone on their batches together."""

import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from lit_shift import HashedSGD, WTAHashHead, targets


def train(case, rank):
    """Ranks get batches of 3 and 5; at step 2 the head of the second one computes exactly."""
    torch.manual_seed(rank or 0)
    head = WTAHashHead(32, 200, num_active=6)
    # Ties rotate, and the mean row is renewed, by the count of calls; this makes both the same.
    head._select = lambda x, count, forced: head._index(False).select(x, count, forced)
    model = head if case == "bare head" else nn.Sequential(nn.Linear(32, 32), head)
    exchanges = rank is not None and case in ("factors", "bare head")
    optimizer = HashedSGD(
        model,
        0.1,
        0.9,
        0.01,
        max_grad_norm=3,
        process_group=dist.group.WORLD if exchanges else None,
    )
    if case == "AdamW":
        optimizer = torch.optim.AdamW(model.parameters(), eps=1e-3)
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


def run(rank, folder):
    if rank is not None:
        dist.init_process_group("gloo", (folder / "store").as_uri(), world_size=2, rank=rank)
    cases = {case: train(case, rank) for case in ("factors", "bare head", "dense", "AdamW")}
    torch.save(cases, folder / ("alone" if rank is None else str(rank)))
    if rank is not None:
        train_the_head_alone(rank)
        dist.destroy_process_group()


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.multiprocessing.start_processes(run, (Path(sys.argv[1]),), 2, start_method="fork")
    run(None, Path(sys.argv[1]))
