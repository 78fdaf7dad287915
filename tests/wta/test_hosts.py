"""Processes exchange their sizes without a wait for their GPUs, which the meta device plays."""

import contextlib
import importlib
import os
import time
from datetime import timedelta
from functools import partial

import pytest
import torch
import torch.distributed as dist

from lit_shift import CosineHashHead, HashedSGD, WTAHashHead, shard_head
from lit_shift.functional.row_grad import Factors
from lit_shift.wta.optim import base
from lit_shift.wta.parallel import ddp, hosts
from lit_shift.wta.selection import planner, selector
from tests.training.test_device import META, Literals, Traffic
from tests.wta.test_sharding import run

pytestmark = pytest.mark.cpu_kernels


def connect():
    """The group passes for one without a CPU back end. Its first exchange needs values."""
    dist.get_backend_config = lambda _: "cuda:gloo"
    assert hosts.gather_numbers(dist.group.WORLD, dist.get_rank()) == [[0, 1]]
    return dist.group.WORLD, dist.get_rank()


def step_without_waiting():
    """In a forked process, so nothing that it replaces is put back."""
    importlib.import_module("torch.distributed._tools.fake_collectives")  # those of meta tensors
    group, rank = connect()
    kinds = WTAHashHead, partial(CosineHashHead, scale=4)
    heads = [shard_head(kind(64, 40_000, rehash_every=2)) for kind in kinds]
    x, y = torch.randn(3 + rank, 64), torch.arange(3 + rank)
    for head in heads:
        head.loss(x, y)
    x, y, heads = x.to(META), y.to(META), [head.to(META) for head in heads]
    hosts.device_of = base.device_of = lambda _: META
    torch.autocast = lambda *_, **__: contextlib.nullcontext()
    torch.is_autocast_enabled, torch.get_autocast_dtype = lambda _: False, None
    selector._may_probe = planner.is_on_gpu = lambda _: True
    optimizers = [HashedSGD(head, max_grad_norm=1) for head in heads]
    traffic = Traffic()
    with traffic, Literals(traffic.counts):
        for step in range(6):
            if step == 3:
                traffic.counts.clear()
            for head, optimizer in zip(heads, optimizers, strict=True):
                head.loss(x, y).backward()
                grads = {p: p.grad for p in head.parameters()}
                base._clip_grad_norm(grads, 1, optimizer.partitions)
                optimizer.zero_grad()
        own = Factors(x[:, : 5 - rank], x, x[:, : 5 - rank].long())
        assert ddp.all_reduce_grad(own, heads[0].weight, group).grad.shape == (8, 5)
    assert traffic.counts["waits"] == traffic.counts["bytes"] == 0


def test_a_sharded_head_and_the_exchange_of_factors_wait_for_nothing(tmp_path):
    run(2, tmp_path, step_without_waiting)


def exchange_while_compiled():
    group, rank = dist.group.WORLD, dist.get_rank()
    gather = torch.compile(lambda x: x + hosts.gather_numbers(group, rank)[0][1], backend="eager")
    assert gather(torch.ones(1)) == 2


def test_a_compiled_function_may_exchange(tmp_path):
    run(2, tmp_path, exchange_while_compiled)


def wait_for_a_late_process():
    hosts.TIME_TO_CONNECT = timedelta(seconds=1)
    group, rank = connect()
    time.sleep(1.5 * rank)
    assert hosts.gather_numbers(group, rank) == [[0, 1]]


def test_an_exchange_waits_as_long_as_its_group_would(tmp_path):
    run(2, tmp_path, wait_for_a_late_process)


def exchange_without_gloo():
    hosts.TIME_TO_CONNECT = timedelta(seconds=0.3)
    if dist.get_rank():
        os.environ["GLOO_SOCKET_IFNAME"] = "missing"
    with pytest.warns(UserWarning, match="GLOO_SOCKET_IFNAME"):
        group, rank = connect()
    assert hosts.gather_numbers(group, rank, 7) == [[0, 1], [7, 7]]


def test_hosts_that_cannot_connect_use_their_group(tmp_path):
    run(2, tmp_path, exchange_without_gloo)
