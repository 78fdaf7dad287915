"""`shard_head` on forked processes, against the whole head on their batches together."""

import copy
import multiprocessing
import os
import signal

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.nn.parallel import DistributedDataParallel

from lit_shift import (
    CosineHashHead,
    HashedAdamW,
    HashedSGD,
    WTAHashHead,
    shard_head,
    swap_head,
    targets,
)
from lit_shift.wta.parallel import partition
from tests.support import assert_near

pytestmark = pytest.mark.cpu_kernels
CLASSES, BATCHES = 101, {1: [8], 2: [3, 5], 3: [5, 0, 3]}


def _join(rank, count, folder, function, arguments):
    torch.set_num_threads(1)
    dist.init_process_group(
        "gloo", (folder / f"store{count}").as_uri(), rank=rank, world_size=count
    )
    function(*arguments)
    dist.barrier()


def run(count, folder, function, *arguments):
    options = {"args": (count, folder, function, arguments), "start_method": "fork"}
    torch.multiprocessing.start_processes(_join, nprocs=count, **options)


def own(tensor):
    return tensor.split(BATCHES[dist.get_world_size()])[dist.get_rank()]


def make(kind, **settings):
    settings = {"num_active": CLASSES, **settings}
    return kind(32, CLASSES, **settings, **({"scale": 4} if kind is CosineHashHead else {}))


def under_targets(head, x, y):
    with targets(head, y):
        return F.cross_entropy(head(x) / 2 + torch.arange(CLASSES).cos(), y, reduction="none")


def check_calls():
    x, y, weight = torch.randn(8, 32), torch.randint(CLASSES, (8,)), torch.rand(CLASSES)
    y[1], lists = -100, torch.randint(CLASSES, (8, 3))
    lists[:3, 2] = -100

    def trimmed(lists):
        return lists[:, : int((lists >= 0).any(0).sum())]

    calls = [
        lambda h, x, of: h.loss(x, of(y), weight=weight, label_smoothing=0.1),
        lambda h, x, of: h.loss(x, of(y), mix_target=of(lists[:, 0]), lam=0.3, reduction="sum"),
        lambda h, x, of: h.loss(x, of(y), reduction="none"),
        lambda h, x, of: h.multilabel_loss(x, trimmed(of(lists)), pos_weight=weight),
        lambda h, x, of: h.active_logits(x, of(y)).logits,
        lambda h, x, of: under_targets(h, x, of(y)),
        lambda h, x, of: F.cross_entropy(h(x), of(y), reduction="none"),
        lambda h, x, of: h(x) + 0,
        lambda h, x, of: h.topk(x, 60)[0],
    ]
    for kind in (WTAHashHead, CosineHashHead):
        for active, training in ((CLASSES, True), (CLASSES, False), (None, True)):
            whole = make(kind, num_active=active).train(training)
            part, count = shard_head(whole), dist.get_world_size()
            for call in calls:
                all_x, own_x = x.clone().requires_grad_(), own(x).clone().requires_grad_()
                expected, found = call(whole, all_x, lambda t: t), call(part, own_x, own)
                assert_near(found, own(expected) if found.dim() else expected)
                # As under DDP, the gradients are those of the processes' mean.
                dx, *rest = torch.autograd.grad(
                    expected.square().sum(), [all_x, *whole.parameters()]
                )
                share = found.square().sum() * (count if found.dim() else 1)
                own_dx, *own_rest = torch.autograd.grad(share, [own_x, *part.parameters()])
                assert_near(own_dx / count, own(dx))
                for a, b in zip(own_rest, rest, strict=True):
                    assert_near(a, b[part.partition.own.start :][: len(a)])
            allow = weight > (0.2, 0.97, 0.5)[dist.get_rank()]
            for options in ({"exclude": own(lists)}, {"allow": allow if dist.get_rank() else None}):
                found = part.topk(own(x), 9, **options)
                torch.testing.assert_close(found, whole.topk(own(x), 9, **options))


def check_the_estimate():
    whole, x = make(WTAHashHead, num_active=8), 2 * torch.randn(1, 32)
    logits, classes, log_weights = shard_head(whole).active_logits(x.expand(2000, -1))
    assert classes.size(1) == 8 * dist.get_world_size() and (classes.diff() > 0).all()
    assert_near(logits, whole(x)[0][classes])
    sums = (logits + log_weights).exp().sum(1)
    assert (sums.mean() - whole(x).exp().sum()).abs() < 4 * sums.std() / 2000**0.5


def check_the_pool():
    """Its gradient is that of its classes, whether all processes have a pool or only some."""
    for all_pool in (True, False):
        whole, x, y = WTAHashHead(64, 16_384), torch.randn(8, 64), torch.randint(16_384, (8,))
        part = shard_head(whole)
        part.selector.adapts &= all_pool or dist.get_rank() == 0
        own_x = own(x).clone().requires_grad_()
        logits, classes, log_weights, _ = part.layer.active(part.selector, own_x, own(y)[:, None])
        assert len(classes) == (1 if all_pool else len(own_x))
        rows = classes.expand_as(logits)
        expected = F.linear(own_x, whole.weight, whole.bias).gather(1, rows)
        assert_near(logits, expected)
        assert_near(*(torch.autograd.grad(z.square().sum(), own_x)[0] for z in (logits, expected)))
        assert ((rows == own(y)[:, None]) & (log_weights == 0)).any(1).all()
        assert_near(part.loss(own(x), own(y)), whole.eval().loss(x, y), 0.01)


def train(model, wrapped, optimizer, of):
    generator = torch.Generator().manual_seed(1)
    for _ in range(3):
        x = torch.randn(8, 32, generator=generator)
        y = torch.randint(model.head.num_classes, (8,), generator=generator)
        wrapped(of(x), of(y)).backward()
        optimizer.step()
        optimizer.zero_grad()


class Model(nn.Module):
    def __init__(self, head):
        super().__init__()
        self.body, self.head = nn.Linear(32, 32), head

    def forward(self, x, y):
        return self.head.loss(self.body(x), y)


def whole_state(model):
    state = model.state_dict()
    return {k: v.full_tensor() if k.startswith("head") else v for k, v in state.items()}


def check_training():
    for kind in (WTAHashHead, CosineHashHead):
        for optimizer, options in (
            (HashedSGD, {"lr": 0.1, "momentum": 0.9}),
            (HashedAdamW, {"eps": 1e-3}),
        ):
            whole, rows = Model(make(kind)), torch.randn(9, 32)
            model = shard_head(copy.deepcopy(whole))
            alone = optimizer(whole, **options, max_grad_norm=0.5)
            together = optimizer(
                model, **options, max_grad_norm=0.5, process_group=dist.group.WORLD
            )
            for _ in range(2):
                train(whole, whole, alone, lambda t: t)
                train(model, DistributedDataParallel(model), together, own)
                for head, each in ((whole.head, alone), (model.head, together)):
                    head.add_classes(rows, each)
                    head.configure(num_active=head.num_classes)
                if kind is WTAHashHead:  # a new bias is the median of one share
                    whole.head.bias.data = whole_state(model)["head.bias"]
                torch.testing.assert_close(whole_state(model), whole.state_dict())


def check_logits_after_steps():
    whole, x, y = make(WTAHashHead, num_active=8), torch.randn(8, 32), torch.arange(8)
    head, held = shard_head(whole), []
    optimizer = HashedSGD(head, 1.0)
    for _ in range(3):
        held.append(head(own(x)))
        F.cross_entropy(held[-1], own(y), reduction="sum").backward()
        optimizer.step()
    assert_near(held[0], own(whole(x)))


def check_refusals():
    head, rank = shard_head(make(WTAHashHead)), dist.get_rank()
    tied = nn.Sequential(nn.Embedding(9, 4), WTAHashHead(4, 9))
    tied[1].weight = tied[0].weight
    even = Model(shard_head(WTAHashHead(32, 6)))
    for call, cause in [
        (lambda: head.topk(torch.ones(1, 32), 1 + rank), "must call a sharded head alike"),
        (lambda: shard_head(WTAHashHead(32, 9 + rank)), "is at: shard_head of"),
        (lambda: shard_head(WTAHashHead(32, 1)), "too few for"),
        (lambda: shard_head(tied), "tied"),
        (lambda: shard_head(swap_head(nn.Conv2d(4, 9, 1))), "ConvHead cannot"),
        (lambda: shard_head(make(WTAHashHead, exact_eval=False)), "leave exact_eval on"),
        (lambda: head.calibrate(torch.ones(4, 32)), "cannot be calibrated"),
        (lambda: head.load_state_dict(nn.Linear(32, 102).state_dict()), "has 102 rows"),
        (lambda: DistributedDataParallel(even)(torch.ones(1, 32), torch.arange(1)), "a replica"),
    ]:
        with pytest.raises((ValueError, RuntimeError), match=cause):
            call()


def check_everything():
    for check in (
        check_calls,
        check_the_estimate,
        check_the_pool,
        check_training,
        check_logits_after_steps,
        check_refusals,
    ):
        torch.manual_seed(0)
        check()


@pytest.mark.slow
@pytest.mark.parametrize("count", [2, 3])
def test_it_equals_the_whole_head(count, tmp_path):
    run(count, tmp_path, check_everything)


def train_on(folder, source):
    """Takes three steps, from a head that no process has built whole."""
    partition.PIECE_ELEMENTS = 500
    model = shard_head(Model(make(WTAHashHead, device="meta")))
    assert len(model.head.to_linear().weight.unique(dim=0)) == CLASSES > len(model.head.weight)
    optimizer = HashedAdamW(model, eps=1e-3)
    if source:
        state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
        dcp.load(state, checkpoint_id=folder / source)
        set_state_dict(
            model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
        )
    else:
        dcp.save({"model": model.state_dict()}, checkpoint_id=folder / "start")
    train(model, DistributedDataParallel(model), optimizer, own)
    state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
    dcp.save(state, checkpoint_id=folder / str(dist.get_world_size()))


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_its_checkpoint_loads_at_another_world_size_and_into_a_linear_layer(tmp_path):
    run(2, tmp_path, train_on, tmp_path, None)
    run(3, tmp_path, train_on, tmp_path, "2")
    whole, dense = Model(make(WTAHashHead)), Model(nn.Linear(32, CLASSES))
    dcp.load({"model": whole.state_dict()}, checkpoint_id=tmp_path / "start")
    dcp.load({"model": dense.state_dict()}, checkpoint_id=tmp_path / "3")
    optimizer = HashedAdamW(whole, eps=1e-3)
    for _ in range(2):
        train(whole, whole, optimizer, lambda t: t)
    torch.testing.assert_close(dense.state_dict(), whole.state_dict())


def lose_a_process():
    head = shard_head(make(WTAHashHead, num_active=8))
    loss = head.loss(torch.randn(4, 32), torch.arange(4))
    if dist.get_rank():
        os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(RuntimeError, match=r"by peer|Broken pipe"):
        loss.backward()
    os._exit(7)


def test_the_others_raise_when_a_process_dies(tmp_path):
    start = multiprocessing.get_context("fork").Process
    processes = [start(target=_join, args=(r, 2, tmp_path, lose_a_process, ())) for r in range(2)]
    for process in processes:
        process.start()
    for process in processes:
        process.join(60)
        process.kill()
    assert [process.exitcode for process in processes] == [7, -signal.SIGKILL]


def test_it_needs_a_process_group():
    with pytest.raises(ValueError, match="init_process_group"):
        shard_head(make(WTAHashHead))
