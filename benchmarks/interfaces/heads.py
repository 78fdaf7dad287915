"""The hashed head from Python and Lightning. Those in benchmarks/head/ measure what it learns."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.interfaces.case import Inputs, Race, case
from benchmarks.interfaces.serving import quiet_trainer
from lit_shift import HashedAdamW, WTAHashHead, swap_head
from lit_shift.training import Classifier

WIDTH, BATCH, CLASSES = 200, 100, 15_000


def _layer(inputs: Inputs, rows: int = BATCH) -> tuple[str, nn.Linear, Tensor, Tensor]:
    """With features that lie near their classes' rows, as a trained layer's do."""
    layer = nn.Linear(WIDTH, inputs.count(CLASSES))
    labels = torch.randint(layer.out_features, (rows,))
    x = layer.weight.detach()[labels] * 30 + torch.randn(rows, WIDTH) * 0.5
    return f"{rows:,} rows, {layer.out_features:,} classes", layer, x, labels


def _step(layer: nn.Module, optimizer: torch.optim.Optimizer, x: Tensor, labels: Tensor) -> None:
    F.cross_entropy(layer(x), labels).backward()
    optimizer.step()
    optimizer.zero_grad()


def _trainable(dense: nn.Linear) -> tuple[tuple, tuple]:
    head = WTAHashHead.from_linear(nn.Linear(WIDTH, dense.out_features))
    head.load_state_dict(dense.state_dict())
    return (head, HashedAdamW(head)), (dense, torch.optim.AdamW(dense.parameters(), fused=True))


@case
def head_step(inputs: Inputs) -> Race:
    work, dense, *batch = _layer(inputs)
    ours, theirs = (partial(_step, *own, *batch) for own in _trainable(dense))
    return Race(work, ours, {"nn.Linear": theirs}, tolerance=None)


@case
def head_topk(inputs: Inputs) -> Race:
    work, dense, x, _ = _layer(inputs)
    head = swap_head(nn.Sequential(dense.requires_grad_(False)))[0].eval()
    exact = {"nn.Linear": lambda: dense(x).topk(1)[1]}
    return Race(work, lambda: head.topk(x, 1)[1], exact, tolerance=0)


@case
def head_add_classes(inputs: Inputs) -> Race:
    _, dense, *batch = _layer(inputs)
    (head, hashed), (_, adamw) = both = _trainable(dense)
    for own in both:
        _step(*own, *batch)

    def ours() -> None:
        head.add_classes(10, hashed)
        _step(head, hashed, *batch)

    def by_hand() -> None:
        for name, old in [*dense.named_parameters()]:
            new = old.new_zeros(10, *old.shape[1:])
            setattr(dense, name, grown := nn.Parameter(torch.cat([old.detach(), new])))
            state = adamw.state.pop(old).items()
            adamw.state[grown] = {k: torch.cat([v, new]) if v.dim() else v for k, v in state}
        adamw.param_groups[0]["params"] = [*dense.parameters()]
        _step(dense, adamw, *batch)

    work = f"10 more than {dense.out_features:,}, and a step"
    return Race(work, ours, {"nn.Linear": by_hand}, tolerance=None)


@case
def validate_many_classes(inputs: Inputs) -> Race:
    work, dense, x, labels = _layer(inputs, 10 * BATCH)
    module = Classifier("softmax_layer", dense.out_features, {"in_features": WIDTH}, head={})
    module.model.get_classifier().load_state_dict(dense.state_dict())
    batches = [*zip(x.split(BATCH), labels.split(BATCH), strict=True)]
    trainer, loader = quiet_trainer(inputs), torch.utils.data.DataLoader(batches, None)

    def ours() -> list[float]:
        (scores,) = trainer.validate(module, loader, verbose=False)
        return [scores[f"val/{name}"] for name in ("loss", "top1", "top5")]

    @torch.no_grad()
    def by_hand() -> Tensor:
        sums = torch.zeros(3)
        for rows, own in loader:
            hits = (logits := dense(rows)).topk(5)[1] == own[:, None]
            sums += torch.stack(
                [F.cross_entropy(logits, own) * BATCH, hits[:, 0].sum(), hits.sum()]
            )
        return sums / len(x)

    return Race(work, ours, {"A loop": by_hand})
