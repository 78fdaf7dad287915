"""Tasks for a large classifier, each with its model, optimizer and exact evaluation."""

from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

CONTEXT, EMBEDDING, WIDTH, HELD_OUT_WORDS = 3, 64, 256, 20_000
Split = tuple[Tensor, Tensor]  # inputs and labels


class Task(NamedTuple):
    train: Split
    test: Split
    classes: int
    width: int
    batch: int
    body: Callable[[], nn.Module]
    optimizer: str  # sgd or adamw
    options: dict[str, float]  # the rate falls linearly to zero
    metric: str
    in_order: bool = False


def _next_item(train: Tensor, test: Tensor, classes: int, metric: str) -> Task:
    """Each row is CONTEXT items and the one after them."""

    def body() -> nn.Module:
        table = nn.Embedding(classes, EMBEDDING)
        nn.init.normal_(table.weight, std=0.05)
        hidden = nn.Linear(CONTEXT * EMBEDDING, WIDTH), nn.GELU(), nn.LayerNorm(WIDTH)
        return nn.Sequential(table, nn.Flatten(), nn.Dropout(0.2), *hidden, nn.Dropout(0.2))

    splits = [(rows[:, :-1], rows[:, -1]) for rows in (train, test)]
    options = {"lr": 3e-3, "weight_decay": 0.1}
    return Task(*splits, classes, WIDTH, 1024, body, "adamw", options, metric)


def words(folder: Path) -> Task:
    """The next word of WikiText-2's test.txt and valid.txt, whose last words are held out."""
    text = " ".join((folder / f"{name}.txt").read_text("utf-8") for name in ("test", "valid"))
    tokens, numbers = text.split(), {"<unk>": 0}
    train = [numbers.setdefault(word, len(numbers)) for word in tokens[:-HELD_OUT_WORDS]]
    test = [numbers.get(word, 0) for word in tokens[-HELD_OUT_WORDS:]]
    windows = (torch.tensor(part).unfold(0, CONTEXT + 1, 1) for part in (train, test))
    return _next_item(*windows, len(numbers), "perplexity")


def purchases(path: Path) -> Task:
    """A user's next item, from lines of `user item` in time order. Last items are held out."""
    histories = defaultdict(list)
    for user, item in np.loadtxt(path, dtype=np.int64).tolist():
        histories[user].append(item)
    windows = [
        F.pad(torch.tensor(items), (CONTEXT - 1, 0)).unfold(0, CONTEXT + 1, 1)
        for items in histories.values()
        if len(items) > 2
    ]
    train = torch.cat([own[:-1] for own in windows])
    test = torch.stack([own[-1] for own in windows[::2]])
    return _next_item(train, test, int(max(train.max(), test.max())) + 1, "ndcg@10")


def features(folder: Path) -> Task:
    """One layer on {train,test}_{features,labels}.npy, centred and scaled to a mean norm of 8."""
    (x, labels), (test_x, test_labels) = (
        [torch.from_numpy(np.load(folder / f"{s}_{part}.npy")) for part in ("features", "labels")]
        for s in ("train", "test")
    )
    x, test_x = x.float(), test_x.float()
    mean = x.mean(0)
    scale = 8 / x.sub_(mean).norm(dim=1).mean()
    splits = (x.mul_(scale), labels.long()), (test_x.sub_(mean).mul_(scale), test_labels.long())
    options = {"lr": 3.2, "momentum": 0.9}
    return Task(*splits, int(labels.max()) + 1, x.size(1), 256, nn.Identity, "sgd", options, "top1")


def synthetic(changes: bool) -> Task:
    """Samples of two kinds: frequency tells the likely classes, or a label has nine close rivals.

    They are mixed, each with half of the classes; or all are of the first kind until halfway.
    """
    classes, width, half = 10_000, 128, 5000
    centres = torch.randn(classes // 10, width).repeat_interleave(10, 0)
    centres += 0.3 * torch.randn(classes, width)

    def split(has_rivals: Tensor) -> Split:
        rows = len(has_rivals)
        labels = torch.where(has_rivals, half + torch.randint(half, (rows,)), zipf(half, rows))
        strength = torch.where(has_rivals, 1, 0.15)[:, None]
        return strength * centres[labels] + torch.randn(rows, width), labels

    kinds = torch.arange(200_000) >= 100_000
    tested = torch.ones(20_000, dtype=torch.bool) if changes else kinds[::10]
    rest = classes, width, 256, nn.Identity, "adamw", {"lr": 0.01, "weight_decay": 0.1}, "top1"
    return Task(split(kinds), split(tested), *rest, in_order=changes)


def zipf(classes: int, count: int) -> Tensor:
    """Labels whose frequency falls as 1 / rank."""
    return ((classes + 1) ** torch.rand(count, dtype=torch.float64)).long() - 1


def narrowed(task: Task, width: int | None) -> Task:
    """With features that are cut to their principal components."""
    if width in (None, task.width):
        return task
    basis = torch.svd_lowrank(task.train[0][:: max(len(task.train[0]) // 8192, 1)], width, 1)[2]
    train, test = ((x @ basis, labels) for x, labels in (task.train, task.test))
    return task._replace(train=train, test=test, width=width)


@torch.no_grad()
def evaluate(body: nn.Module, layer: nn.Linear, split: Split) -> dict[str, float]:
    """Over all classes, in float32."""
    losses, ranks = [], []
    body.eval()
    for inputs, labels in zip(*(tensor.split(1024) for tensor in split), strict=True):
        logits = F.linear(body(inputs), layer.weight, layer.bias)
        losses.append(F.cross_entropy(logits, labels, reduction="none"))
        ranks.append((logits > logits.gather(1, labels[:, None])).sum(1))
    body.train()
    loss, rank = torch.cat(losses).mean(), torch.cat(ranks)
    results = {
        "log_loss": loss,
        "perplexity": loss.exp(),
        "top1": 100 * (rank == 0).double().mean(),
        "ndcg@10": ((rank < 10) / (rank + 2).log2()).mean(),
    }
    return {name: float(f"{value.item():.5g}") for name, value in results.items()}
