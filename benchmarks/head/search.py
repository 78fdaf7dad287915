"""`topk` at its defaults on the heads that `trained_heads` saved: its recall, and races.

python -m benchmarks.head.search FOLDER

The index is built as a user's calls would have it built. Each FAISS index is then searched just
hard enough for a recall of 0.999, on the very queries that are timed.
"""

import bisect
import itertools
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import faiss
import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.common import harness
from lit_shift import CosineHashHead, WTAHashHead, native

KS, FIRST_ROWS, FAISS_ROWS, GOAL = (1, 10, 100), 1024, 1024, 0.999
EFFORTS = sorted({round(2 ** (i / 2)) for i in range(25)})
Search = Callable[[Tensor, int], Any]


def load(path: Path) -> tuple[WTAHashHead, Tensor]:
    stored = torch.load(path)
    (classes, width), has_bias = stored["state"]["weight"].shape, "bias" in stored["state"]
    if stored["cosine"]:
        head: WTAHashHead = CosineHashHead(width, classes)
    else:
        head = WTAHashHead(width, classes, has_bias)
    head.load_state_dict(stored["state"])
    return head.eval(), stored["features"]


def recall(found: Tensor, best: Tensor) -> float:
    return (found[:, :, None] == best[:, None]).any(2).double().mean().item()


def dense_peers(head: WTAHashHead) -> dict[str, Search]:
    """A cosine head's rows are normalised ahead. NumPy's product is faster on some processors."""
    layer = head.to_linear()
    weight, bias = layer.weight.detach(), None if layer.bias is None else layer.bias.detach()

    def in_numpy(x: Tensor, k: int) -> Any:
        logits = torch.from_numpy(x.numpy() @ weight.numpy().T)
        return (logits if bias is None else logits.add_(bias)).topk(k)

    peers: dict[str, Search] = {"torch": lambda x, k: F.linear(x, weight, bias).topk(k)}
    halves = weight.bfloat16(), None if bias is None else bias.bfloat16()
    peers["torch, bfloat16"] = lambda x, k: F.linear(x.bfloat16(), *halves).topk(k)
    return peers | {"NumPy": in_numpy}


def race(sides: dict[str, Search], x: Tensor, batch: int, k: int, rounds: int) -> dict[str, Any]:
    """Each side makes a run of calls in its turn, after a pause in which others' threads sleep."""
    calls, times = max(32 // batch, 1), {name: [] for name in sides}
    for turn in range(rounds):
        batches = x.roll(-turn * calls * batch, 0).split(batch)[:calls]
        for name, search in sides.items():
            time.sleep(0.15)
            began = time.perf_counter()
            for rows in batches:
                search(rows, k)
            times[name].append((time.perf_counter() - began) / calls * 1e6)
    micros = {name: harness.quartiles(own) for name, own in times.items()}
    peer = min((name for name in sides if name != "topk"), key=lambda name: micros[name][1])
    return {"us": micros, "peer": peer, "speed_up": harness.speed_up(times[peer], times["topk"])}


def faiss_peer(kind: str, head: WTAHashHead, x: Tensor, k: int) -> tuple[Search, dict[str, Any]]:
    """The mean row changes no ranking, and FAISS too does better without it. It takes no bias."""
    weight, began = head.to_linear().weight.detach(), time.perf_counter()
    rows, kind = (weight - weight.mean(0)).numpy(), kind.format(pairs=weight.size(1) // 2)
    index = faiss.index_factory(rows.shape[1], kind, faiss.METRIC_INNER_PRODUCT)
    index.train(rows[::5].copy())
    index.add(rows)
    built, best = time.perf_counter() - began, head.topk(x, k, exact=True)[1]
    knob = "efSearch" if "HNSW" in kind else "k_factor_rf"

    def recall_at(effort: int) -> float:
        faiss.ParameterSpace().set_index_parameter(index, knob, effort)
        return recall(torch.from_numpy(index.search(x.numpy(), k)[1]), best)

    effort = EFFORTS[bisect.bisect_left(EFFORTS, GOAL, hi=len(EFFORTS) - 1, key=recall_at)]
    facts = {"recall": round(recall_at(effort), 5), knob: effort, "build_s": round(built, 2)}
    return lambda rows, k: index.search(rows.numpy(), k), facts


def measure(path: Path, kinds: list[str], rounds: int) -> dict[str, Any]:
    head, features = load(path)
    rows_in_a_call = 1 if head.weight.numel() >= head.searcher.least_work else 16
    first, x = itertools.cycle(features[:FIRST_ROWS].split(rows_in_a_call)), features[FIRST_ROWS:]
    calls = 0
    while not head.searcher.index:
        head.topk(next(first), 1)
        calls += 1
    index, classes = head.searcher.index, head.num_classes
    result: dict[str, Any] = {"shape": [*head.weight.shape], "calls_before_the_index": calls}
    result["memory"] = round(index.nbytes / head.weight.nbytes, 4)
    dense = dense_peers(head)
    for k in KS:
        found = index.bounded(head.layer, head.as_rows(x), k, 1.0, classes)
        own = {"recall": round(recall(found.classes, head.topk(x, k, exact=True)[1]), 6)}
        own["computed"] = round(found.computed.double().mean().item() / classes, 5)
        for batch in (1, 256):
            for rows in x.split(batch)[:3]:  # the head times the dense layer first
                head.topk(rows, k)
            # A processor without bfloat16 arithmetic takes seconds for a large batch.
            slow = () if batch == 1 or native.kernels().has_bfloat16() else ["torch, bfloat16"]
            peers = {name: peer for name, peer in dense.items() if name not in slow}
            own[f"batch {batch}"] = race({**peers, "topk": head.topk}, x, batch, k, rounds)
        result[f"k={k}"] = own
    for kind in kinds if head.bias is None else ():
        peer, facts = faiss_peer(kind, head, x[:FAISS_ROWS], 10)
        for batch in (1, 256):
            sides = {"FAISS": peer, "topk": head.topk}
            facts[f"batch {batch}"] = race(sides, x[:FAISS_ROWS], batch, 10, rounds)
        result[f"FAISS {kind}"] = facts
    began = time.perf_counter()
    head.searcher.rebuild(head.layer, head.as_rows(x[:64]))
    return result | {"build_s": round(time.perf_counter() - began, 3)}


@torch.no_grad()
def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--heads", nargs="+", help="by default, all")
    parser.add_argument("--rounds", type=int, default=5)
    kinds = ["PQ{pairs}x4fs,RFlat", "RR,RaBitQfs,RFlat", "HNSW32"]
    parser.add_argument("--faiss", nargs="*", default=kinds, help="index_factory's names")
    parser.add_argument("--faiss-heads", nargs="*", default=["distilgpt2", "SmolLM2-135M"])
    args = parser.parse_args()
    harness.restart_with_tuned_allocator()
    results = {}
    for name in args.heads or sorted(path.stem for path in args.folder.glob("*.pt")):
        kinds = args.faiss if name in args.faiss_heads else []
        results[name] = measure(args.folder / f"{name}.pt", kinds, args.rounds)
        print(name, results[name], flush=True)
    harness.save(results, args.out)


if __name__ == "__main__":
    main()
