"""Races `optimize_for_inference` at batch 1 on a GPU against eager, torch.compile and CUDA graphs.

python -m benchmarks.gpu.latency

Each type is raced against peers whose weights and input have that type. In float32, both sides may
use TF32. With `--device cpu` it is a rehearsal, without torch.compile and CUDA graphs.
"""

import copy
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.common import devices, harness, runtimes
from benchmarks.common.plain import plain_variants
from lit_shift import optimize_for_inference

MODEL, TARGET = "enhanced_addressnet_a", 3.0
TYPES = ["float32", "float16", "bfloat16"]


def race(model: nn.Module, x: Tensor, kind: str, compiled: bool, rounds: int) -> dict[str, Any]:
    """Nothing, where the device cannot run the optimized model in this type."""
    dtype = getattr(torch, kind)
    fast = optimize_for_inference(model, dtype=dtype)
    if fast.dtype != dtype:
        return {}
    plain, cast = plain_variants(copy.deepcopy(model).to(dtype)), x.to(dtype)
    runtimes.eager(plain["channels-last"], cast)()  # makes its indices
    for form in list(plain) if compiled else ():
        plain[f"compiled {form}"] = torch.compile(copy.deepcopy(plain[form]), dynamic=False)
    sides = {peer: runtimes.eager(m, cast) for peer, m in plain.items()}
    sides["native, its own graph"] = partial(fast, x)
    runtimes.errors({f"{s} in {kind}": run for s, run in sides.items()}, runtimes.eager(model, x)())
    turns = {side: (run, 1) for side, run in sides.items()}
    result = devices.contest(turns, x.device.type, rounds, drop_beyond=3)
    return {**result, "batch": len(x), "compiled_peers": compiled}


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--parts", nargs="+", default=[MODEL])
    parser.add_argument("--rounds", type=int, default=50)
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--types", nargs="+", choices=TYPES, default=TYPES)
    parser.add_argument(
        "--compiled",
        nargs="*",
        choices=TYPES,
        default=TYPES[:1],
        help="the types in which torch.compile is a peer too",
    )
    args = parser.parse_args()
    torch.backends.cudnn.benchmark = torch.backends.cuda.matmul.allow_tf32 = True
    results = {}
    for name in args.parts:
        model, x = (each.to(args.device) for each in runtimes.realistic(name))
        x = torch.cat([x, x.new_empty(args.batch - 1, *x.shape[1:]).normal_()])
        for kind in args.types:
            compiled = args.device == "cuda" and kind in args.compiled
            if result := race(model, x, kind, compiled, args.rounds):
                if kind == "float32" and args.batch == 1:
                    result["target"] = TARGET
                title = name if kind == "float32" else f"{name}, {kind}"
                results[title] = result
                devices.report(title, result)
                devices.write(results, args.device, args.out)


if __name__ == "__main__":
    main()
