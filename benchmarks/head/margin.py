"""Trains ArcFace on fixed features: densely, by Partial FC's rule, and with `CosineHashHead`.

python -m benchmarks.head.margin FEATURES

benchmarks/head/tasks.py says what FEATURES holds. They are first cut to their `--width` principal
components, the size of a face embedding. The methods start from the same weights, see the same
batches, and take turns. Testing is exact and is not timed.
"""

import math
from collections.abc import Callable
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.common import harness
from benchmarks.head import tasks, twins
from lit_shift import CosineHashHead, HashedSGD

SCALE, MARGIN, SAMPLE_RATE, MOMENTUM = 32.0, 0.3, 0.1, 0.9


def arcface(x: Tensor, rows: Tensor, labels: Tensor, bfloat16: bool) -> Tensor:
    """Dividing the logits by the norms is less work than normalising rows wider than a batch."""
    with torch.autocast("cpu", enabled=bfloat16):
        logits = F.linear(SCALE * F.normalize(x), rows) / rows.norm(dim=1)
    cosines = (logits.gather(1, labels[:, None]) / SCALE).clamp(-1 + 1e-7, 1 - 1e-7)
    angles = cosines.acos() + MARGIN
    lowered = torch.where(angles < math.pi, angles.cos(), cosines - MARGIN * math.sin(MARGIN))
    return F.cross_entropy(logits.scatter(1, labels[:, None], SCALE * lowered), labels)


def dense(weight: Tensor, bfloat16: bool) -> Callable:
    weight = nn.Parameter(weight)
    optimizer = torch.optim.SGD([weight], momentum=MOMENTUM, fused=True)
    return twins.stepper(optimizer, lambda x, labels: arcface(x, weight, labels, bfloat16))


def partial_fc(weight: Tensor, bfloat16: bool) -> Callable:
    """The batch's labels and random others, a tenth of the classes. Only their rows are updated."""
    momentum = torch.zeros_like(weight)

    def step(x: Tensor, labels: Tensor, lr: float) -> None:
        keys = torch.rand(len(weight)).index_fill_(0, labels, 2)
        chosen = keys.topk(max(int(SAMPLE_RATE * len(weight)), len(labels))).indices.sort().values
        rows = weight[chosen].requires_grad_()
        arcface(x, rows, torch.searchsorted(chosen, labels), bfloat16).backward()
        momentum[chosen] = velocity = rows.grad.add_(momentum[chosen], alpha=MOMENTUM)
        weight.index_add_(0, chosen, velocity, alpha=-lr)

    return step


def hashed(weight: Tensor, bfloat16: bool) -> Callable:
    head = CosineHashHead(weight.size(1), len(weight), SCALE, MARGIN, device="meta")
    head.weight = nn.Parameter(weight)
    return twins.stepper(HashedSGD(head, momentum=MOMENTUM), head.loss)


METHODS = {"dense": dense, "Partial FC": partial_fc, "head": hashed}


def main() -> None:
    parser = twins.parser(__doc__, METHODS, epochs=2, lr=1.0)
    parser.add_argument("path", type=Path)
    parser.add_argument("--width", type=int, default=512)
    parser.add_argument("--steps", type=int, help="time only so many steps, and do not test")
    args = parser.parse_args()
    harness.restart_with_tuned_allocator()
    torch.manual_seed(args.seed)
    task = tasks.narrowed(tasks.features(args.path), args.width)
    torch.manual_seed(args.seed)
    (x, labels), start = task.train, nn.Linear(task.width, task.classes).weight.detach()
    order = twins.shuffled(len(x), task.batch, args.epochs)[: args.steps]
    sample = x[order[0]], labels[order[0]]
    bfloat16 = twins.bfloat16_is_faster(lambda on: dense(start.clone(), on), sample)
    weights = {name: start.clone() for name in args.methods}
    steps = {name: METHODS[name](weight, bfloat16) for name, weight in weights.items()}
    results = twins.train(steps, [(x[rows], labels[rows]) for rows in order], args)
    for name, weight in () if args.steps else weights.items():
        rows = F.normalize(weight)
        found = torch.cat([(part @ rows.T).argmax(1) for part in task.test[0].split(1024)])
        results[name]["top1"] = round(100 * (found == task.test[1]).double().mean().item(), 2)
    facts = {"classes": task.classes, "width": task.width, "steps": len(order)}
    twins.report(results, args, **facts, bfloat16=bfloat16)


if __name__ == "__main__":
    main()
