"""Exchanges sizes from host to host. To read them from NCCL, a host would wait for its GPU."""

import secrets
import warnings
import weakref
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from lit_shift._torch_private import timeout_of

TIME_TO_CONNECT = timedelta(seconds=30)
# For each group of GPUs, the same processes under Gloo; None if they could not connect.
_hosts: weakref.WeakKeyDictionary[dist.ProcessGroup, Any] = weakref.WeakKeyDictionary()


def device_of(group: dist.ProcessGroup) -> torch.device:
    """Where the group's collectives take their tensors."""
    if "nccl" in dist.get_backend_config(group):
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


def _gather(group: dist.ProcessGroup, hosts: Any, *numbers: int) -> list[list[int]]:
    """Without `hosts`, through the group's device."""
    options = dist.distributed_c10d.AllgatherOptions()
    if hosts and hosts is not group:
        options.timeout = timeout_of(group)  # their own is the time to connect
    own = torch.tensor(numbers, dtype=torch.int64, device="cpu" if hosts else device_of(group))
    rows = own.new_empty(group.size(), len(own))
    (hosts or group).allgather([[*rows]], [own], options).wait()
    return rows.T.tolist()


def _connect(group: dist.ProcessGroup) -> Any:
    """`new_group` would need the processes outside this group too.

    Gloo goes by the machines' names, and fails on some clusters on which NCCL finds its way.
    """
    # All arrive together, and share a name that no earlier attempt has left in the store.
    (names,) = _gather(group, None, secrets.randbits(62))
    store = dist.PrefixStore(f"lit_shift/{names[0]}", group.get_group_store())
    hosts, cause = None, "another process failed"
    try:
        hosts = dist.ProcessGroupGloo(store, group.rank(), group.size(), TIME_TO_CONNECT)
    except RuntimeError as error:
        cause = str(error)
    if all(*_gather(group, None, hosts is not None)):
        return hosts
    warnings.warn(
        f"the processes cannot connect by Gloo ({cause}), so each step of a hashed head waits for "
        "the GPU. Set GLOO_SOCKET_IFNAME to the network interface that joins your machines",
        stacklevel=1,
    )
    return None


@torch.compiler.disable
def gather_numbers(group: dist.ProcessGroup, *numbers: int) -> list[list[int]]:
    """Gives each number by rank. All processes of the group call it together."""
    if "cpu:" in dist.get_backend_config(group):
        return _gather(group, group, *numbers)
    if group not in _hosts:
        _hosts[group] = _connect(group)
    return _gather(group, _hosts[group], *numbers)
