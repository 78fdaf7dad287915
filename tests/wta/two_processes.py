"""Trains under DDP and FSDP on two processes, and alone on their batches together."""

import copy
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from lit_shift import HashedAdamW, HashedSGD, WTAHashHead
from lit_shift.wta.losses.active import Choice


def draw_by_features(layer, x, count, forced, **_):
    """Draws follow from the rank and the count of calls. These depend on neither."""
    keys = (x.detach().float() @ layer.weight.detach().T).scatter(1, forced, torch.inf)
    classes = keys.topk(count).indices.sort().values
    return classes, (classes != forced) * (classes % 3.0)


def train(case, rank):
    """Ranks get batches of 3 and 5; at step 2 the head of the second one computes exactly."""
    torch.manual_seed(0 if "FSDP" in case else rank or 0)
    head = WTAHashHead(32, 200, num_active=6)
    head.selector.draw = lambda *given, **named: Choice(*draw_by_features(*given, **named))
    model = head if case == "bare head" else nn.Sequential(nn.Linear(32, 32), head)
    exchanges = rank is not None and case in ("factors", "bare head", "HashedAdamW", "unused")
    group = dist.group.WORLD if exchanges else None
    wrapped = model
    if "FSDP" in case and rank is not None:
        if case == "FSDP by layer":
            fully_shard(head)
        fully_shard(model)
        with pytest.raises(ValueError, match="one of torch's optimizers"):
            HashedSGD(model)
    if case in ("AdamW", "unused, AdamW", "static") or "FSDP" in case:
        optimizer = torch.optim.AdamW(model.parameters(), eps=1e-3)
    elif case == "HashedAdamW":
        optimizer = HashedAdamW(model, eps=1e-3, max_grad_norm=3, process_group=group)
    else:
        optimizer = HashedSGD(model, 0.1, 0.9, 0.01, max_grad_norm=3, process_group=group)
    if rank is not None and "FSDP" not in case:
        options = {"find_unused_parameters": "unused" in case, "static_graph": case == "static"}
        wrapped = DistributedDataParallel(model, **options)
    torch.manual_seed(9)
    for step in range(4):
        for _ in range(2):
            shares = torch.randn(8, 32).split([3, 5]), torch.randint(200, (8,)).split([3, 5])
            for own, (x, y) in enumerate(zip(*shares, strict=True)):
                if rank in (own, None):
                    head.train((step, own) != (2, 1))
                    logits = wrapped(x)
                    (F.cross_entropy(logits, y) / (2 if rank is None else 1)).backward()
        if exchanges and step == 0:
            with pytest.raises(RuntimeError, match="max_grad_norm"):
                nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()
    assert not head.selector.has_warned
    state = {
        k: v.full_tensor() if hasattr(v, "full_tensor") else v
        for k, v in model.state_dict().items()
    }
    with pytest.warns(UserWarning, match="compute all its logits"):
        last = logits.detach() + 0
    if rank is not None:
        dist.broadcast_object_list(second := [last], 1)
        (last,) = second
    return {**state, "the second batch's last logits": last}


def train_the_head_alone(rank):
    """An optimizer that is given only the head cannot keep its weight from DDP."""
    for whole_model in (True, False):
        torch.manual_seed(rank)
        model = nn.Sequential(nn.Linear(32, 32), head := WTAHashHead(32, 200, num_active=6))
        optimizer = HashedSGD(
            model if whole_model else head, params=head.parameters(), process_group=dist.group.WORLD
        )
        wrapped, y = DistributedDataParallel(model), torch.randint(200, (3,))
        loss = F.cross_entropy(wrapped(torch.randn(3, 32)), y)
        if whole_model:
            loss.backward()
            optimizer.step()
            dist.broadcast(first := head.weight.detach().clone(), 0)
            assert torch.equal(first, head.weight)
        else:
            with pytest.raises(RuntimeError, match="the very module that DDP wraps"):
                loss.backward()


def check_that_replicas_with_their_own_pools_stay_alike(rank):
    """At the last step the second process scans."""
    torch.manual_seed(0)
    head = WTAHashHead(64, 16_384)
    twin, optimizer = copy.deepcopy(head), HashedSGD(head, 1, process_group=dist.group.WORLD)
    wrapped = DistributedDataParallel(head)
    torch.manual_seed(rank)
    for step in range(2):
        x, y = torch.randn(3 + rank, 64), torch.randint(16_384, (3 + rank,))
        head.selector.adapts = twin.selector.adapts = not (step and rank)
        F.cross_entropy(wrapped(x), y).backward()
        optimizer.step()
        optimizer.zero_grad()
        grads = torch.autograd.grad(twin.loss(x, y), [*twin.parameters()])
        for parameter, grad in zip(twin.parameters(), grads, strict=True):
            dist.all_reduce(grad)
            parameter.data -= grad / 2
    assert head.selector.planner.plan.pools
    torch.testing.assert_close(head.weight, twin.weight)


def check_that_ranks_draw_apart():
    torch.manual_seed(0)
    classes = WTAHashHead(32, 200, num_active=20).active_logits(torch.randn(3, 32)).classes
    dist.all_gather(both := [torch.empty_like(classes) for _ in range(2)], classes)
    assert not torch.equal(*both)


def run(rank, folder):
    if rank is not None:
        dist.init_process_group("gloo", (folder / "store").as_uri(), world_size=2, rank=rank)
    names = ["factors", "bare head", "dense", "AdamW", "HashedAdamW", "unused", "unused, AdamW"]
    cases = {case: train(case, rank) for case in (*names, "static", "FSDP", "FSDP by layer")}
    torch.save(cases, folder / ("alone" if rank is None else str(rank)))
    if rank is not None:
        train_the_head_alone(rank)
        check_that_ranks_draw_apart()
        check_that_replicas_with_their_own_pools_stay_alike(rank)
        dist.destroy_process_group()


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.multiprocessing.start_processes(run, (Path(sys.argv[1]),), 2, start_method="fork")
    run(None, Path(sys.argv[1]))
