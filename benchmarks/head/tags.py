"""Predicts the set of a user's later purchases from the earlier ones, densely and with the head.

python -m benchmarks.head.tags VIDEO_GAMES.txt

The file has lines of `user item` in time order. Each history is cut in half, and a tenth of the
users is held out. The model averages the earlier items' embeddings. Both methods start from the
same weights, see the same batches, and take turns. Testing is exact and is not timed.
"""

import copy
from collections import defaultdict
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from benchmarks.common import harness
from benchmarks.head import twins
from lit_shift import HashedAdamW, WTAHashHead

WIDTH, BATCH, TOP = 128, 256, 10
OPTIONS = {"weight_decay": 0.1}


def batch_of(histories: list[Tensor]) -> tuple[Tensor, Tensor]:
    """The earlier items, padded with 0, which is no item; and the later ones, padded with -100."""
    earlier = pad_sequence([each[: len(each) // 2] for each in histories], True, 0)
    return earlier, pad_sequence([each[len(each) // 2 :] for each in histories], True, -100)


def dense(model: nn.Sequential, bfloat16: bool) -> twins.Step:
    def loss(earlier: Tensor, later: Tensor) -> Tensor:
        """The usual sum, written so that it needs no multi-hot target, which is faster."""
        x = model[0](earlier)
        with torch.autocast("cpu", enabled=bfloat16):
            logits = model[1](x)
        own = logits.gather(1, later.clamp(min=0)) * (later >= 0)
        return (F.softplus(logits).sum(dtype=torch.float32) - own.sum()) / len(x)

    return twins.stepper(torch.optim.AdamW(model.parameters(), **OPTIONS, fused=True), loss)


def hashed(model: nn.Sequential, bfloat16: bool) -> twins.Step:
    head = model[1] = WTAHashHead.from_linear(model[1])

    def loss(earlier: Tensor, later: Tensor) -> Tensor:
        return head.multilabel_loss(model[0](earlier), later, reduction="sum") / len(later)

    return twins.stepper(HashedAdamW(model, **OPTIONS), loss)


METHODS = {"dense": dense, "head": hashed}


@torch.no_grad()
def precision(model: nn.Sequential, histories: list[Tensor]) -> float:
    """At TOP, in per cent, among the items that the user has not yet bought."""
    hits = 0.0
    for first in range(0, len(histories), BATCH):
        earlier, later = batch_of(histories[first : first + BATCH])
        best = model.eval()(earlier).scatter_(1, earlier, -torch.inf).topk(TOP).indices
        hits += (best[:, :, None] == later[:, None]).any(2).sum().item()
    return round(100 * hits / (TOP * len(histories)), 3)


def main() -> None:
    parser = twins.parser(__doc__, METHODS, epochs=3, lr=0.01)
    parser.add_argument("path", type=Path)
    args = parser.parse_args()
    harness.restart_with_tuned_allocator()
    bought = defaultdict(dict)  # a repeated purchase counts once
    for user, item in np.loadtxt(args.path, dtype=np.int64).tolist():
        bought[user][item] = None
    histories = [torch.tensor([*items]) for items in bought.values() if len(items) > 1]
    train, test = [h for i, h in enumerate(histories) if i % 10], histories[::10]
    classes = int(torch.cat(histories).max()) + 1

    torch.manual_seed(args.seed)
    table, layer = nn.EmbeddingBag(classes, WIDTH, padding_idx=0), nn.Linear(WIDTH, classes)
    nn.init.normal_(table.weight, std=0.05)
    counts = torch.cat([each[len(each) // 2 :] for each in train]).bincount(minlength=classes)
    layer.bias.data = ((counts + 1) / len(train)).logit()
    start = nn.Sequential(nn.Sequential(table, nn.LayerNorm(WIDTH), nn.Dropout(0.5)), layer)
    order = twins.shuffled(len(train), BATCH, args.epochs)
    batches = [batch_of([train[i] for i in rows.tolist()]) for rows in order]
    bfloat16 = twins.bfloat16_is_faster(lambda on: dense(copy.deepcopy(start), on), batches[0])
    models = {name: copy.deepcopy(start) for name in args.methods}
    steps = {name: METHODS[name](model, bfloat16) for name, model in models.items()}
    results = twins.train(steps, batches, args)
    for name, model in models.items():
        results[name]["precision@10"] = precision(model, test)
    nn.init.zeros_(layer.weight)
    facts = {"classes": classes, "test_users": len(test), "bfloat16": bfloat16}
    twins.report(results, args, **facts, most_popular_items=precision(start, test))


if __name__ == "__main__":
    main()
