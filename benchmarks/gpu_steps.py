"""Races bfloat16 training steps on a GPU against eager, torch.compile and CUDA graphs.

python -m benchmarks.gpu_steps

With `--device cpu` it is a rehearsal: the same code at toy sizes, without CUDA graphs.
"""

import copy
import os
from collections.abc import Callable
from typing import Any

import timm
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks import devices, harness
from benchmarks.plain import plain_variants
from benchmarks.train_step import stepper
from benchmarks.turns import SGD, turn
from lit_shift import HashedSGD, WTAHashHead

NETWORKS = {"enhanced_addressnet_a": 256, "addressnet_20": 128}
CLASSES = (10_000, 30_000, 100_000, 300_000, 1_000_000)
TARGETS = {"network": 1.5, "head": 5.0}


def in_bfloat16(call: Callable[..., Any], device: str) -> Callable[..., Any]:
    """A CUDA graph cannot hold autocast's cache."""
    return torch.autocast(device, torch.bfloat16, cache_enabled=False)(call)


def network(name: str, batch: int, device: str, rounds: int) -> dict[str, Any]:
    model = timm.create_model(name, device=device)
    images = torch.randn(batch, *model.pretrained_cfg["input_size"], device=device)
    labels = torch.randint(model.num_classes, (batch,), device=device)
    plain = plain_variants(model)
    del plain["reference"]  # it copies its offsets from the host in each call
    torch.compiler.reset()
    stepper(plain["channels-last"], "reference", images[:2], labels[:2])()  # makes its indices
    for variant in ("sliced", "channels-last") if device == "cuda" else ():
        plain[f"compiled {variant}"] = torch.compile(copy.deepcopy(plain[variant]), dynamic=False)
    exact = stepper(plain["sliced"], "reference", images, labels)()
    steps = {
        peer: stepper(m, "native" if m is model else "reference", images, labels, bfloat16=True)
        for peer, m in {**plain, "native": model}.items()
    }
    # Every side is held to the error that plain PyTorch makes in bfloat16.
    errors = {
        peer: ((step()[1] - exact[1]).norm() / exact[1].norm()).item()
        for peer, step in steps.items()
    }
    for peer in [peer for peer, error in errors.items() if not error < 2 * errors["sliced"]]:
        if peer == "native":
            raise SystemExit(f"{name}: the gradients' errors against float32 are {errors}")
        del steps[peer]
    result = devices.contest({peer: (step, 1) for peer, step in steps.items()}, device, rounds)
    return {**result, "gradient_errors": errors}


def head(classes: int, batch: int, device: str, rounds: int) -> dict[str, Any]:
    os.environ["LIT_SHIFT_BACKEND"] = "native"
    layer = nn.Linear(512, classes, device=device)
    data = [
        (torch.randn(batch, 512, device=device).div(8).requires_grad_(), labels)
        for labels in torch.randint(classes, (16, batch), device=device)
    ]
    hashed = WTAHashHead.from_linear(copy.deepcopy(layer))
    with torch.no_grad():
        values, chosen = hashed.topk(data[0][0], 8)
        expected = layer(data[0][0]).gather(1, chosen)
        torch.testing.assert_close(values, expected, atol=1e-3, rtol=0)

    def dense(x: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(layer(x), labels)

    torch.compiler.reset()
    optimizer = torch.optim.SGD(layer.parameters(), **SGD, fused=True)
    turns = {
        "dense": turn(in_bfloat16(dense, device), optimizer, data, 1),
        "compiled dense": turn(in_bfloat16(torch.compile(dense), device), optimizer, data, 1),
        "native": turn(in_bfloat16(hashed.loss, device), HashedSGD(hashed, **SGD), data, 16),
    }
    return devices.contest(turns, device, rounds)


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--parts", nargs="+", default=[*NETWORKS, "head"])
    parser.add_argument("--rounds", type=int, default=20)
    args = parser.parse_args()
    torch.manual_seed(0)
    torch.backends.cudnn.benchmark = True
    real, results = args.device == "cuda", {}
    for name in NETWORKS.keys() & args.parts:
        results[name] = network(name, NETWORKS[name] if real else 2, args.device, args.rounds)
        results[name]["target"] = TARGETS["network"]
    if "head" in args.parts:
        sizes = CLASSES if real else CLASSES[:1]
        heads = {n: head(n, 512 if real else 16, args.device, args.rounds) for n in sizes}
        wins = next((n for n, own in heads.items() if own["speed_up"][1] > 1), None)
        results["head"] = {**heads[sizes[-1]], "target": TARGETS["head"], "wins_from": wins}
        results["head"]["by_classes"] = {n: own["speed_up"] for n, own in heads.items()}
    devices.save(results, args.device, args.out)


if __name__ == "__main__":
    main()
