"""Times the head's sparse update on a GPU under skewed classes, against even ones.

python -m benchmarks.gpu.skew

With `--device cpu` it is a rehearsal: the same code at toy sizes, without CUDA graphs.
"""

import os
from collections.abc import Callable

import torch
from torch import Tensor

from benchmarks.common import devices, harness
from lit_shift.functional.row_grad import Factors
from lit_shift.functional.sparse_sgd import SgdOptions, SgdState, sparse_sgd

WIDTH, UPDATES = 512, 10
SHAPES = ((512, 256), (8192, 64))  # the batch, and each sample's active classes


def active_classes(classes: int, batch: int, count: int, device: str) -> dict[str, Tensor]:
    even = torch.randint(classes, (batch, count), device=device)
    popular = even[:1].expand(batch, -1)
    return {
        "even": even,
        "one class in every sample": torch.cat([popular[:, :1], even[:, 1:]], 1),
        "Zipf": (classes ** torch.rand(batch, count, device=device)).long() - 1,
        "the same classes in every sample": popular.contiguous(),
    }


def update_times(
    classes: int, batch: int, count: int, device: str, rounds: int
) -> dict[str, list[float]]:
    """Milliseconds for SGD with momentum from the gradient's factors, their sort included."""
    weight, momentum_buffer = torch.zeros(2, classes, WIDTH, device=device)
    grad, x = torch.randn(batch, count, device=device), torch.randn(batch, WIDTH, device=device)
    state = SgdState(momentum_buffer, weight.new_ones(()), weight.new_zeros(classes))
    dirty = torch.zeros(classes, dtype=torch.bool, device=device)

    def runner(active: Tensor) -> Callable[[], None]:
        def updates() -> None:
            for _ in range(UPDATES):
                options = SgdOptions(0.1, 0.9, 0, False)
                sparse_sgd(Factors(grad, x, active), options, weight, state, dirty)

        run = devices.GraphPool().capture(updates) if device == "cuda" else updates

        def awaited() -> None:
            run()
            torch.get_device_module(device).synchronize()

        return awaited

    kinds = active_classes(classes, batch, count, device)
    times = harness.race({name: runner(active) for name, active in kinds.items()}, rounds)
    return {name: harness.quartiles([ms / UPDATES for ms in own]) for name, own in times.items()}


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--rounds", type=int, default=20)
    args = parser.parse_args()
    os.environ["LIT_SHIFT_BACKEND"] = "native"
    torch.manual_seed(0)
    classes, shapes = (1_000_000, SHAPES) if args.device == "cuda" else (1000, ((16, 8),))
    results = {}
    for batch, count in shapes:
        times = update_times(classes, batch, count, args.device, args.rounds)
        results[f"batch {batch}, {count} active"] = times
        for name, ms in times.items():
            print(f"batch {batch}, {count} active, {name}: {harness.spread(ms)} ms")
    devices.save(results, args.device, args.out)


if __name__ == "__main__":
    main()
