"""Trains SASRec to predict a user's next item, and recommends items that the user has not seen.

    python examples/recommender.py HISTORIES.txt

Each line has a user's number and then their items in time order, numbered from 1. A user's last
item is the test, and the one before it validates. `--dense` trains without lit_shift, to compare.

Paper: Self-Attentive Sequential Recommendation. Kang and McAuley, 2018.
"""

import argparse
import time
from pathlib import Path

import lightning
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

import lit_shift

WIDTH, LENGTH, DROPOUT, TOP = 96, 50, 0.5, 10


class SASRec(lightning.LightningModule):
    def __init__(self, items: int, dense: bool) -> None:
        super().__init__()
        self.items, self.places = nn.Embedding(items, WIDTH), nn.Embedding(LENGTH, WIDTH)
        for table in (self.items, self.places):
            nn.init.normal_(table.weight, std=0.02)
        self.entry = nn.Sequential(nn.LayerNorm(WIDTH), nn.Dropout(DROPOUT))
        block = nn.TransformerEncoderLayer(WIDTH, 2, WIDTH, DROPOUT, "gelu", batch_first=True)
        self.blocks = nn.TransformerEncoder(block, 2)
        self.head = lit_shift.WTAHashHead(WIDTH, items, bias=False)
        self.head.weight, self.dense = self.items.weight, dense

    def forward(self, histories: Tensor) -> Tensor:
        """Features for each place of [users, length] items, which are padded at the end with 0."""
        length = histories.size(1)
        x = self.entry(self.items(histories) + self.places.weight[:length])
        mask = nn.Transformer.generate_square_subsequent_mask(length, self.device)
        return self.blocks(x, mask, is_causal=True)

    def training_step(self, histories: Tensor) -> Tensor:
        following = histories[:, 1:]
        x = self(histories[:, :-1])[following > 0]
        logits = F.linear(x, self.items.weight) if self.dense else self.head(x)
        return F.cross_entropy(logits, following[following > 0])

    def recommend(self, histories: Tensor) -> Tensor:
        """The best items that each user has not seen. Item 0 is no item, so it is left out too."""
        last = self(histories)[torch.arange(len(histories)), (histories > 0).sum(1) - 1]
        return self.head.topk(last, TOP, exclude=F.pad(histories, (0, 1)))[1]

    def validation_step(self, histories: Tensor, _: int = 0, split: str = "val") -> None:
        last = (histories > 0).sum(1, keepdim=True) - 1
        hits = self.recommend(histories.scatter(1, last, 0)[:, :-1]) == histories.gather(1, last)
        gains = hits / torch.arange(2, TOP + 2, device=self.device).log2()
        scores = {f"{split}/recall": hits.sum() / len(hits), f"{split}/ndcg": gains.sum(1).mean()}
        self.log_dict(scores, batch_size=len(hits), prog_bar=True)

    def test_step(self, histories: Tensor) -> None:
        self.validation_step(histories, split="test")

    def configure_optimizers(self) -> dict:
        optimizer = torch.optim.AdamW(self.parameters(), weight_decay=0.1, fused=True)
        steps = int(self.trainer.estimated_stepping_batches)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, steps, pct_start=0.1)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}


def loader(users: list[Tensor], held_out: int, shuffle: bool = False) -> DataLoader:
    """Users of like length share a batch, so that little of it is padding."""
    kept = sorted((items[: len(items) - held_out][-LENGTH - 1 :] for items in users), key=len)
    batches, first = [], 0
    while first < len(kept):
        count = max(1024 // len(kept[first]), 1)
        batches.append(pad_sequence(kept[first : first + count], batch_first=True))
        first += count
    return DataLoader(batches, batch_size=None, shuffle=shuffle)


def main(argv: list[str] | None = None) -> dict[str, float]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("histories", type=Path)
    parser.add_argument("--epochs", type=int, default=20)
    parser.add_argument("--dense", action="store_true")
    args = parser.parse_args(argv)
    lightning.seed_everything(0)
    lines = args.histories.read_text("utf-8-sig").splitlines()
    users = [torch.tensor([*map(int, line.split()[1:])]) for line in lines if len(line.split()) > 4]
    model = SASRec(int(torch.cat(users).max()) + 1, args.dense)
    options = {"logger": False, "enable_checkpointing": False, "devices": 1}
    trainer = lightning.Trainer(max_epochs=args.epochs, check_val_every_n_epoch=5, **options)
    began = time.perf_counter()
    trainer.fit(model, loader(users, 2, shuffle=True), loader(users, 1))
    print(f"Trained in {time.perf_counter() - began:.0f} s")
    scores = trainer.test(model, loader(users, 0))[0]
    with torch.no_grad():
        print("For the first user:", model.eval().recommend(users[0][None, -LENGTH:])[0].tolist())
    return dict(scores)


if __name__ == "__main__":
    main()
