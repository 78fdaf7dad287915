"""The states of Python's, NumPy's and torch's random streams, as a checkpoint can hold them."""

import random
from typing import Any

import numpy as np
import torch


def random_state(device: torch.device) -> dict[str, Any]:
    kind, key, *rest = np.random.get_state()
    state = {"python": random.getstate(), "numpy": (kind, np.asarray(key).tolist(), *rest)}
    if device.type in ("cuda", "mps"):
        state[device.type] = torch.get_device_module(device).get_rng_state(device)
    return {**state, "cpu": torch.get_rng_state()}


def set_random_state(state: dict[str, Any], device: torch.device) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["cpu"])
    if device.type != "cpu" and device.type in state:
        torch.get_device_module(device).set_rng_state(state[device.type], device)
