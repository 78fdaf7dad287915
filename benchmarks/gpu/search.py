"""Races `topk` on a GPU against the dense 16-bit layer: eager, compiled and as a CUDA graph.

python -m benchmarks.gpu.search [--folder FOLDER]

Each call's classes are read on the host, as in decoding. Weights and features are Gaussian, which
leaves a search more classes to compute than trained ones do; `--folder` adds the heads that
`benchmarks.head.trained_heads` saved. With `--device cpu` it is a rehearsal at a toy size.
"""

import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.common import devices, harness
from lit_shift import WTAHashHead
from lit_shift.wta.search.index import most_computed

SHAPES = {"cuda": [(768, 50_257), (2048, 128_256), (512, 1_000_000)], "cpu": [(256, 16_384)]}
BATCHES, KS, ROWS, CALLS = (1, 8, 32), (1, 50), 512, 16
Search = Callable[[Tensor], Tensor]


def heads(device: str, folder: Path | None) -> Iterator[tuple[str, WTAHashHead, Tensor]]:
    for width, classes in SHAPES[device]:
        head = WTAHashHead(width, classes, bias=False, device=device)
        yield f"{width} × {classes}", head, torch.randn(ROWS, width)
    for path in sorted(folder.glob("*.pt")) if folder else ():
        stored = torch.load(path)
        (classes, width), has_bias = stored["state"]["weight"].shape, "bias" in stored["state"]
        if not stored["cosine"]:
            head = WTAHashHead(width, classes, has_bias)
            head.load_state_dict(stored["state"])
            yield path.stem, head, stored["features"][:ROWS]


def replayed(search: Search, like: Tensor) -> Search:
    given, found = like.clone(), search(like).clone()
    replay = devices.GraphPool().capture(lambda: found.copy_(search(given)))

    def call(x: Tensor) -> Tensor:
        given.copy_(x)
        replay()
        return found

    return call


def race(head: WTAHashHead, x: Tensor, batch: int, k: int, rounds: int) -> dict[str, Any]:
    """`topk` chooses its own way. The side "search alone" shows what it chose from."""
    index, layer, watch = head.searcher.index, head.layer, head.searcher.watch

    def dense(rows: Tensor) -> Tensor:
        return F.linear(rows, layer.weight, layer.bias).topk(k)[1]

    peers: dict[str, Search] = {"dense": dense}
    if x.is_cuda:
        torch.compiler.reset()
        peers["compiled dense"] = torch.compile(dense, dynamic=False)
        peers |= {f"{name}, graph": replayed(peer, x[:batch]) for name, peer in peers.items()}
    ours = {
        "topk": lambda rows: head.topk(rows, k)[1],
        "search alone": lambda rows: index.topk(layer, rows, k, 1.0, None, watch)[1],
    }

    def run_of_calls(search: Search) -> Callable[[], object]:
        batches = itertools.cycle(x[: len(x) // batch * batch].split(batch))
        return lambda: [search(rows).tolist() for rows in itertools.islice(batches, CALLS)]

    times = harness.race({name: run_of_calls(s) for name, s in (peers | ours).items()}, rounds)
    ms = {name: harness.quartiles([t / CALLS for t in own]) for name, own in times.items()}
    peer = min(peers, key=lambda name: ms[name][1])
    # Of equal logits, any class will do.
    found = index.bounded(layer, x, k, 1.0, most_computed(head.num_classes, batch))
    exact = F.linear(
        x.float(), layer.weight.float(), None if head.bias is None else head.bias.float()
    )
    exact, settled = exact.to(x.dtype), found.computed >= 0
    is_right = exact.gather(1, found.classes.clamp(min=0)) >= exact.topk(k).values[:, -1:]
    return {
        "ms": ms,
        "compared": [peer, "topk"],
        "speed_up": harness.speed_up(times[peer], times["topk"]),
        "recall": (is_right | ~settled[:, None]).double().mean().item(),
        "gave_up": (~settled).double().mean().item(),
        "median_computed": found.computed.abs().median().item(),
    }


@torch.no_grad()
def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--folder", type=Path)
    parser.add_argument("--rounds", type=int, default=20)
    args = parser.parse_args()
    torch.manual_seed(0)
    half, results = devices.half_type(args.device), {}
    for name, head, features in heads(args.device, args.folder):
        head, x = head.to(args.device, half).eval(), features.to(args.device, half)
        head.searcher.rebuild(head.layer, x[:64])
        if not head.searcher.index:
            raise SystemExit(f"{name} got no index; see `lit-shift doctor`")
        for batch, k in itertools.product(BATCHES, KS):
            title = f"{name}, batch {batch}, k = {k}"
            results[title] = result = race(head, x, batch, k, args.rounds)
            devices.report(title, result)
            devices.write(results, args.device, args.out)
            if result["recall"] < 0.995:
                raise SystemExit(f"{title}: the recall is {result['recall']}")


if __name__ == "__main__":
    main()
