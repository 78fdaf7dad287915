"""Races a training step, forward and backward, on the kernels against plain PyTorch.

python -m benchmarks.training.step
"""

import argparse
import copy
import os
from collections.abc import Callable
from typing import Any

import timm
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.common import harness, runtimes
from benchmarks.common.plain import plain_variants

LOSS_SCALE = 256  # keeps float16 gradients from underflowing


def stepper(
    model: nn.Module, backend: str, images: Tensor, labels: Tensor, half: torch.dtype | None = None
) -> Callable[[], Any]:
    """A call that returns the loss and the gradients, under autocast to `half` if that is given."""

    def step() -> tuple[Tensor, Tensor]:
        os.environ["LIT_SHIFT_BACKEND"] = backend
        with torch.autocast(images.device.type, half, half is not None, cache_enabled=False):
            loss = F.cross_entropy(model(images), labels)
        scaled = half == torch.float16
        grads = torch.autograd.grad(loss * LOSS_SCALE if scaled else loss, list(model.parameters()))
        flat = torch.cat([grad.flatten() for grad in grads])
        return loss.detach(), flat / LOSS_SCALE if scaled else flat

    return step


def compare(
    name: str, batch: int, rounds: int, with_compile: bool, bfloat16: bool
) -> dict[str, Any]:
    torch.manual_seed(0)
    model = timm.create_model(name)
    images = torch.randn(batch, *model.pretrained_cfg["input_size"])
    labels = torch.randint(model.num_classes, (batch,))
    plain = plain_variants(model)
    peers = dict(plain)
    if with_compile:
        torch.compiler.reset()  # or the second model would be compiled for dynamic shapes
        for variant in ("reference", "sliced", "sliced, matmul"):
            peers[f"torch.compile of {variant}"] = torch.compile(copy.deepcopy(plain[variant]))
    steps = {peer: stepper(m, "reference", images, labels) for peer, m in peers.items()}
    steps["native"] = stepper(model, "native", images, labels)

    # A ReLU input within rounding of zero falls on either side, so gradients match only in norm.
    loss, grads = steps["native"]()
    for peer in peers:
        peer_loss, peer_grads = steps[peer]()
        error = (peer_grads - grads).norm() / grads.norm()
        if not (torch.isclose(peer_loss, loss, rtol=2e-6) and error < 0.02):
            verdict = f"{name}, {peer}: loss {peer_loss}, not {loss}; gradients off by {error:.2%}"
            if peer in plain:
                raise SystemExit(verdict)
            print(f"Left out, because it disagrees with its eager form too. {verdict}")
            del steps[peer]

    if bfloat16:  # its gradients are too rough to compare through so many ReLUs
        for variant, own in (plain | {"native": model}).items():
            backend = "native" if own is model else "reference"
            steps[peer := f"{variant}, bfloat16"] = stepper(
                own, backend, images, labels, torch.bfloat16
            )
            if not torch.isclose(peer_loss := steps[peer]()[0], loss, rtol=0.02):
                raise SystemExit(f"{name}, {peer}: loss {peer_loss}, not {loss}")

    times = harness.race(steps, rounds)
    ours = runtimes.fastest(times, lambda side: side.startswith("native"))
    rows = {
        peer: {
            "ms": harness.quartiles(times[peer]),
            "native_speed_up": harness.speed_up(times[peer], times[ours]),
            "peak_mb": harness.peak_megabytes(step),
        }
        for peer, step in steps.items()
    }
    print(f"\n{name}, batch {batch}: median (quartiles) of {rounds} rounds; ratios to {ours}")
    for peer, row in rows.items():
        ms, ratio = harness.spread(row["ms"]), harness.spread(row["native_speed_up"])
        print(f"  {peer:32} {ms:>26} ms  {ratio:>22}×  {row['peak_mb']:>7} MB")
    return rows


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("models", nargs="*", default=["addressnet_20", "enhanced_addressnet_20"])
    parser.add_argument("--batch", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile")
    parser.add_argument(
        "--bfloat16",
        action=argparse.BooleanOptionalAction,
        default=torch.cpu._is_avx512_bf16_supported(),
        help="race both sides under autocast too; by default, where the processor has it",
    )
    parser.add_argument("--default-allocator", action="store_true")
    args = parser.parse_args()
    if not args.default_allocator:
        harness.restart_with_tuned_allocator()
    models = {
        m: compare(m, args.batch, args.rounds, not args.no_compile, args.bfloat16)
        for m in args.models
    }
    harness.save({"batch": args.batch, "rounds": args.rounds, "models": models}, args.out)


if __name__ == "__main__":
    main()
