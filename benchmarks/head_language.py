"""Calibrates distilgpt2's head on one text, and races its top-1 at batch 1 on another.

python -m benchmarks.head_language CALIBRATION.txt OTHER.txt

Each FAISS index is searched just hard enough to agree with the dense layer as often as the head.
"""

import bisect
import itertools
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import faiss
import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks import harness
from lit_shift import WTAHashHead

NAME, CONTEXT, TOKENS, QUERIES = "distilbert/distilgpt2", 256, 4096, 32
EFFORTS = range(1, 513)


def hidden_states(model: Any, path: Path) -> Tensor:
    text = " ".join(path.read_text(encoding="utf-8").split())
    tokens = AutoTokenizer.from_pretrained(NAME)(text, return_tensors="pt").input_ids[0, :TOKENS]
    return torch.cat([model.transformer(part[None])[0][0] for part in tokens.split(CONTEXT)])


def faiss_peer(
    kind: str, weight: Tensor, x: Tensor, best: Tensor, goal: float
) -> tuple[Callable[[Tensor], Any], dict[str, Any]]:
    """The mean row changes no ranking, and FAISS too does better without it."""
    rows, began = (weight - weight.mean(0)).numpy(), time.perf_counter()
    index = faiss.index_factory(rows.shape[1], kind, faiss.METRIC_INNER_PRODUCT)
    index.train(rows[::5].copy())
    index.add(rows)
    built = time.perf_counter() - began
    knob = "efSearch" if "HNSW" in kind else "k_factor_rf"

    def agreement(effort: int) -> float:
        faiss.ParameterSpace().set_index_parameter(index, knob, effort)
        return float((index.search(x.numpy(), 1)[1][:, 0] == best.numpy()).mean())

    effort = EFFORTS[bisect.bisect_left(EFFORTS, goal, hi=len(EFFORTS) - 1, key=agreement)]
    facts = {"agreement": agreement(effort), knob: effort, "build_s": round(built, 2)}
    return lambda row: index.search(row.numpy(), 1), facts


@torch.no_grad()
def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("calibration", type=Path)
    parser.add_argument("other", type=Path)
    parser.add_argument("--recall", type=float, default=0.99)
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--faiss", nargs="*", default=["HNSW32", "PQ384x4fs,RFlat"])
    args = parser.parse_args()
    harness.restart_with_tuned_allocator()
    model = AutoModelForCausalLM.from_pretrained(NAME).eval()
    layer, head = model.lm_head, WTAHashHead.from_linear(model.lm_head)
    calibration = head.calibrate(
        hidden_states(model, args.calibration), args.recall, batch_size=None
    )
    print(calibration)
    x = hidden_states(model, args.other)
    best, began = head.topk(x, 1, exact=True)[1][:, 0], time.perf_counter()
    for row in x[:QUERIES].split(1):  # these make the codes, and then the rows in 8 bits
        head.topk(row, 1)
    built = round(time.perf_counter() - began, 2)
    goal = (
        (torch.cat([head.topk(row, 1)[1][0] for row in x.split(1)]) == best).double().mean().item()
    )
    exact, halves = {"agreement": 1.0}, (layer.weight - layer.weight.mean(0)).bfloat16()
    rounded = {"agreement": ((x.bfloat16() @ halves.T).argmax(1) == best).double().mean().item()}
    peers = {
        "dense": (lambda row: layer(row).topk(1), exact),
        "hashed": (lambda row: head.topk(row, 1), {"agreement": goal, "build_s": built}),
        **{f"FAISS {k}": faiss_peer(k, layer.weight, x, best, goal) for k in args.faiss},
        "dense, bfloat16": (lambda row: (row.bfloat16() @ halves.T).topk(1), rounded),
        "dense, NumPy": (lambda row: (layer.weight.numpy() @ row[0].numpy()).argmax(), exact),
    }

    def turn(search: Callable[[Tensor], Any]) -> Callable[[], Any]:
        rows = itertools.cycle(x.split(1))
        return lambda: [search(row) for row in itertools.islice(rows, QUERIES)]

    times = harness.race({name: turn(search) for name, (search, _) in peers.items()}, args.rounds)
    rows = {}
    for name, (_, facts) in peers.items():
        micros = harness.quartiles([1e3 * ms / QUERIES for ms in times[name]])
        rows[name] = {
            "us": micros,
            "speed_up": harness.speed_up(times["dense"], times[name]),
            **facts,
        }
        print(name, rows[name])
    harness.save({"calibration": calibration._asdict(), "tokens": len(x), "peers": rows}, args.out)


if __name__ == "__main__":
    main()
