"""Learns several labels for each sample, and reports precision@k.

    python examples/tags.py HISTORIES.txt

Each line has a user's number and then their items in time order, numbered from 1. The first half
of a line is the sample, as a bag of words would be, and the items of the second half are its tags.
A tenth of the lines is held out.
"""

import argparse
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

import lit_shift

WIDTH, KS = 128, (1, 5, 10)
NO_WORD, NO_TAG = 0, -100


def collate(lines: list[Tensor]) -> tuple[Tensor, Tensor]:
    words = pad_sequence([line[: len(line) // 2] for line in lines], True, NO_WORD)
    return words, pad_sequence([line[len(line) // 2 :] for line in lines], True, NO_TAG)


def create_model(lines: list[Tensor], classes: int) -> nn.Sequential:
    bag = nn.EmbeddingBag(classes, WIDTH, padding_idx=NO_WORD)
    nn.init.normal_(bag.weight, std=0.05)
    head = lit_shift.WTAHashHead(WIDTH, classes)
    # Each tag starts at its own rate, or the first epoch would go into learning that most are rare.
    counts = torch.cat([line[len(line) // 2 :] for line in lines]).bincount(minlength=classes)
    with torch.no_grad():
        head.bias.copy_(((counts + 1) / len(lines)).logit(1e-7))
    return nn.Sequential(nn.Sequential(bag, nn.LayerNorm(WIDTH), nn.Dropout(0.5)), head)


def train(model: nn.Sequential, batches: DataLoader, epochs: int) -> None:
    body, head = model.train()
    optimizer = lit_shift.HashedAdamW(model, lr=0.01, weight_decay=0.1)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, epochs * len(batches))
    for _ in range(epochs):
        for words, tags in batches:
            loss = head.multilabel_loss(body(words), tags, reduction="sum") / len(tags)
            loss.backward()
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()


@torch.no_grad()
def precision(model: nn.Sequential, batches: DataLoader) -> dict[int, float]:
    """The share of the k best tags that are right, among the items that the sample lacks."""
    (body, head), hits = model.eval(), []
    for words, tags in batches:
        best = head.topk(body(words), max(KS), exclude=words)[1]
        hits.append((best[:, :, None] == tags[:, None]).any(2))
    return {k: torch.cat(hits)[:, :k].float().mean().item() for k in KS}


def main(argv: list[str] | None = None) -> dict[int, float]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("histories", type=Path)
    parser.add_argument("--epochs", type=int, default=5)
    args = parser.parse_args(argv)
    torch.manual_seed(0)
    rows = [line.split()[1:] for line in args.histories.read_text("utf-8-sig").splitlines()]
    lines = [torch.tensor([*map(int, row)]) for row in rows if len(row) > 1]
    training = [line for number, line in enumerate(lines) if number % 10]
    held_out = DataLoader(lines[::10], 256, collate_fn=collate)

    model = create_model(training, int(torch.cat(lines).max()) + 1)
    train(model, DataLoader(training, 256, shuffle=True, collate_fn=collate), args.epochs)
    scores = precision(model, held_out)
    print(", ".join(f"precision@{k}: {score:.2%}" for k, score in scores.items()))
    return scores


if __name__ == "__main__":
    main()
