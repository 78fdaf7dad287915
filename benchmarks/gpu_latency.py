"""Races `optimize_for_inference` at batch 1 on a GPU against eager, torch.compile and CUDA graphs.

python -m benchmarks.gpu_latency

With `--device cpu` it is a rehearsal, without torch.compile and CUDA graphs.
"""

import copy
from functools import partial

import torch

from benchmarks import devices, harness, runtimes
from benchmarks.plain import plain_variants
from lit_shift import optimize_for_inference

MODEL, TARGET = "enhanced_addressnet_a", 2.0


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--parts", nargs="+", default=[MODEL])
    parser.add_argument("--rounds", type=int, default=50)
    args = parser.parse_args()
    torch.backends.cudnn.benchmark = True
    results = {}
    for name in args.parts:
        model, x = (each.to(args.device) for each in runtimes.realistic(name))
        plain = plain_variants(model)
        expected = runtimes.eager(plain["reference"], x)()
        runtimes.eager(plain["channels-last"], x)()  # makes its indices
        for form in list(plain) if args.device == "cuda" else ():
            plain[f"compiled {form}"] = torch.compile(copy.deepcopy(plain[form]), dynamic=False)
        sides = {peer: runtimes.eager(m, x) for peer, m in plain.items()}
        sides["native, its own graph"] = partial(optimize_for_inference(model), x)
        runtimes.errors(sides, expected)
        turns = {side: (run, 1) for side, run in sides.items()}
        results[name] = {**devices.contest(turns, args.device, args.rounds), "target": TARGET}
    devices.save(results, args.device, args.out)


if __name__ == "__main__":
    main()
