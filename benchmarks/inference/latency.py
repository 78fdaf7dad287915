"""Races `optimize_for_inference` against ONNX Runtime and OpenVINO on the same network.

python -m benchmarks.inference.latency

The peers get the best of three ways to write the network. The weights are random, with measured
batch-norm statistics. The peak is a loop of multiply-adds in the same rounds, and our share of it
counts only the arithmetic that the result needs. ONNX Runtime cannot be held to an instruction set,
so pass `--no-peers` with LIT_SHIFT_ISA.
"""

from functools import partial
from typing import Any

import torch

from benchmarks.common import harness, runtimes
from benchmarks.common.peak import needed_multiply_adds, peak_loop
from benchmarks.common.plain import plain_variants
from lit_shift import optimize_for_inference

MODELS = ["enhanced_addressnet_a", "enhanced_addressnet_32", "addressnet_32"]


def compare(name: str, rounds: int, with_peers: bool) -> dict[str, Any]:
    model, x = runtimes.realistic(name)
    fast, halves = (optimize_for_inference(model, dtype=t) for t in (torch.float32, torch.bfloat16))
    batch = torch.cat([x, torch.randn(31, *x.shape[1:])])
    sides = {"ours": partial(fast, x), "ours, batch 32": partial(fast, batch)}
    if halves.dtype == torch.bfloat16:
        sides["ours, bfloat16"] = partial(halves, x)
    if with_peers:
        variants = plain_variants(model)
        sides["PyTorch: sliced"] = runtimes.eager(variants["sliced"], x)
        for form in ("reference", "sliced", "sliced, matmul"):
            peers = runtimes.runtimes(variants[form], x, bfloat16=form == "sliced")
            sides |= {f"{peer}: {form}": run for peer, run in peers.items()}
    errors = runtimes.errors(sides, runtimes.eager(model, x)())

    loop, work = peak_loop()
    times = runtimes.bursts({"peak": loop, **sides}, rounds)
    times["ours, batch 32"] = [ms / len(batch) for ms in times["ours, batch 32"]]
    peak = times.pop("peak")
    needed = needed_multiply_adds(model, x)
    result: dict[str, Any] = {
        "peak_gflops": harness.quartiles([2 * work / ms / 1e6 for ms in peak]),
        "share_of_peak": harness.speed_up([ms * needed / work for ms in peak], times["ours"]),
        "batch_32_speed_up": harness.speed_up(times["ours"], times["ours, batch 32"]),
    }
    if "ours, bfloat16" in times:
        result["bfloat16_speed_up"] = harness.speed_up(times["ours"], times["ours, bfloat16"])
    if with_peers:
        peer = runtimes.fastest(times, lambda side: "ours" not in side and "bfloat16" not in side)
        result["speed_up"] = harness.speed_up(times[peer], times["ours"])
    print(f"\n{name}: median (quartiles) of {rounds} rounds")
    ms = {side: harness.quartiles(own) for side, own in times.items()}
    for key, values in {**ms, **result}.items():
        error = f"ms, error {errors[key]:.1e}" if key in errors else ""
        print(f"  {key:32} {harness.spread(values):>28} {error}")
    return {**result, "ms": ms, "errors": errors, "needed_multiply_adds": needed}


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=25)
    parser.add_argument("--no-peers", action="store_true")
    args = parser.parse_args()
    harness.restart_with_tuned_allocator()
    torch.set_num_threads(args.threads)
    models = {name: compare(name, args.rounds, not args.no_peers) for name in args.models}
    harness.save({"rounds": args.rounds, "models": models}, args.out)


if __name__ == "__main__":
    main()
