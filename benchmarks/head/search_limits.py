"""Races `topk` from its first call on, where a search cannot win, against the dense layer.

python -m benchmarks.head.search_limits

The sides take turns call by call, and the ratio is of their total times, building included.
"""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from benchmarks.common import harness
from lit_shift import WTAHashHead


class Case(NamedTuple):
    batch: int = 1
    k: int = 10
    width: int = 256
    classes: int = 50_000
    calls: int = 2000
    rows: Callable[[Tensor], Any] | None = None  # edits the weight, once
    changes: bool = False
    restriction: str = ""


CASES = {
    "a run that ends as the index is done": Case(calls=0),
    "the same at batch 256": Case(batch=256, calls=0),
    "the weight changes between calls": Case(changes=True, calls=1000),
    "rows that are all alike": Case(rows=lambda weight: weight.copy_(weight[:1].clone())),
    "the same, at batch 256": Case(256, calls=60, rows=lambda w: w.copy_(w[:1].clone())),
    "k = 1,000": Case(k=1000, calls=2000),
    "k = 1,000 at batch 256": Case(batch=256, k=1000, calls=40),
    "three calls of 4,096 rows": Case(batch=4096, calls=3),
    "300 excluded for each of 64 samples": Case(batch=64, calls=200, restriction="exclude"),
    "a mask for each of 64 samples": Case(batch=64, calls=200, restriction="allow"),
    "width 64, 20,000 classes": Case(width=64, classes=20_000, calls=10_000),
    "width 4,096, 10,000 classes": Case(width=4096, classes=10_000, calls=1500),
    "width 2,048, 1,000 classes": Case(width=2048, classes=1000, calls=5000),
    "width 64, 1,000 classes": Case(width=64, classes=1000, calls=20_000),
}


def run(case: Case) -> dict[str, float]:
    layer = nn.Linear(case.width, case.classes)
    if case.rows:
        case.rows(layer.weight), layer.bias.zero_()
    head, options = WTAHashHead.from_linear(layer).eval(), {}
    if case.restriction == "exclude":
        options["exclude"] = torch.randint(case.classes, (case.batch, 300))
    elif case.restriction:
        options["allow"] = torch.rand(case.batch, case.classes) < 0.5
    forbidden = ~options["allow"] if "allow" in options else None

    def dense(x: Tensor) -> Any:
        logits = layer(x)
        if "exclude" in options:
            logits.scatter_(1, options["exclude"], -torch.inf)
        return (logits if forbidden is None else logits.masked_fill_(forbidden, -torch.inf)).topk(
            case.k
        )

    sides, seconds, calls = [dense, lambda x: head.topk(x, case.k, **options)], [0.0, 0.0], 0
    dense(torch.randn(case.batch, case.width))
    while calls < case.calls if case.calls else not head.searcher.index:
        x, found = torch.randn(case.batch, case.width), [None, None]
        if case.changes:
            layer.weight[calls] += 1e-3
        for side in (calls % 2, 1 - calls % 2):
            began = time.perf_counter()
            found[side] = sides[side](x)[0]
            seconds[side] += time.perf_counter() - began
        torch.testing.assert_close(*found, atol=0.02, rtol=0)
        calls += 1
    micros = round(1e6 * seconds[0] / calls)
    return {"calls": calls, "dense_us": micros, "time": round(seconds[1] / seconds[0], 3)}


@torch.no_grad()
def main() -> None:
    args = harness.parser(__doc__).parse_args()
    harness.restart_with_tuned_allocator()
    torch.manual_seed(0)
    results = {}
    for name, case in CASES.items():
        results[name] = run(case)
        print(name, results[name], flush=True)
    harness.save(results, args.out)


if __name__ == "__main__":
    main()
