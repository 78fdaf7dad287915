"""What a Classifier minimises and measures: of one class for each sample, or of several tags."""

from contextlib import nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lit_shift._errors import InputError
from lit_shift.preprocessing.record import Preprocessing
from lit_shift.storage import accuracy
from lit_shift.wta import CosineHashHead, WTAHashHead, targets
from lit_shift.wta.head import heads_in
from lit_shift.wta.losses.labels import PADDING, class_indices

MANY = 1000  # classes


def _has_many_on_host(logits: Tensor) -> bool:
    return logits.is_cpu and logits.size(1) >= MANY


def _widened(logits: Tensor) -> Tensor:
    """To at least float32, whatever the precision."""
    return logits.to(torch.promote_types(logits.dtype, torch.float32))


class OneClass:
    """Cross-entropy, and top-k accuracy."""

    def loss(self, logits: Tensor, labels: Tensor, smoothing: float = 0.0) -> Tensor:
        if labels.dim() == logits.dim() == 2 and not labels.is_floating_point():
            raise InputError(
                f"the labels have shape {list(labels.shape)}; give one class for each sample, or "
                "for several tags pass a FeatureDataModule to the trainer as its datamodule"
            )

        def losses(rows: Tensor, own: Tensor) -> Tensor:
            return F.cross_entropy(_widened(rows), own, reduction="none", label_smoothing=smoothing)

        if torch.is_grad_enabled() or not _has_many_on_host(logits) or len(labels) != len(logits):
            return losses(logits, labels).mean()
        # With a second tensor as large as the logits, glibc returns both to the system each time.
        return torch.cat([*map(losses, logits.chunk(4), labels.chunk(4))]).mean()

    def training_loss(self, module: Any, x: Tensor, labels: Tensor) -> tuple[Tensor, Tensor | None]:
        """Also the logits, except under a head: they would cost, and a margin lowers them."""
        heads = heads_in(module).values()
        with targets(module, labels) if any(head.margin for head in heads) else nullcontext():
            logits = module(x)
        loss = self.loss(logits, labels, module.hparams["label_smoothing"])
        return loss, None if any(head.hashes or head.margin for head in heads) else logits

    def hits(self, logits: Tensor, labels: Tensor) -> dict[str, Tensor]:
        """torchmetrics' top-k accuracy builds one-hot tensors, which is slow among many classes."""
        labels, (values, best) = classes_of(labels), logits.topk(min(5, logits.size(1)))
        # Among equals the answer is the first. On a CPU, `argmax` costs as much as `topk` again.
        is_clear = _has_many_on_host(logits) and bool((values[:, :1] > values[:, 1:2]).all())
        first = best[:, 0] if is_clear else logits.argmax(1)
        hits = first == labels, (best == labels[:, None]).any(1)
        return dict(zip(accuracy.OF_CLASSES, hits, strict=True))


class Tags:
    """Binary cross-entropy summed over the tags, and precision@k. Labels are padded lists."""

    def loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        if labels.dim() != 2 or labels.is_floating_point():
            raise InputError(
                f"the model gives tags, so its labels are integers [batch, n], padded with "
                f"{PADDING}; got {labels.dtype} of shape {list(labels.shape)}"
            )
        logits, places = _widened(logits), class_indices(labels, logits.size(1), PADDING) + 1
        wanted = logits.new_zeros(len(logits), logits.size(1) + 1).scatter_(1, places, 1)[:, 1:]
        return F.binary_cross_entropy_with_logits(logits, wanted, reduction="sum") / len(logits)

    def training_loss(self, module: Any, x: Tensor, labels: Tensor) -> tuple[Tensor, Tensor | None]:
        """A subclass's own `forward` may change the logits, so its loss is of all of them."""
        model, head = module.model, module.model.get_classifier()
        if isinstance(head, WTAHashHead) and head.hashes and not module._has_forward:
            features = model.forward_head(model.forward_features(x), pre_logits=True)
            return head.multilabel_loss(features, labels, reduction="none").mean(), None
        logits = module(x)
        return self.loss(logits, labels), logits

    def hits(self, logits: Tensor, labels: Tensor) -> dict[str, Tensor]:
        best = logits.topk(min(5, logits.size(1))).indices
        are_right = (best[:, :, None] == labels[:, None]).any(2)
        return dict(zip(accuracy.OF_TAGS, (are_right[:, 0], are_right.sum(1) / 5), strict=True))


def objective_of(record: Preprocessing) -> OneClass | Tags:
    return Tags() if record.multilabel else OneClass()


def classes_of(labels: Tensor) -> Tensor:
    """Soft labels, as mixup makes them, count as their likeliest class."""
    return labels.argmax(1) if labels.is_floating_point() else labels


def _bias(model: Any) -> Tensor | None:
    classifier = model.get_classifier() if hasattr(model, "get_classifier") else None
    bias = getattr(classifier, "bias", None)
    return bias.detach() if isinstance(bias, nn.Parameter) else None


class TagStart:
    """Begins a run on tags. It is made while the model is new, to know an untrained bias later."""

    def __init__(self, model: Any, has_weights: bool, **must_be_zero: float) -> None:
        bias, self.must_be_zero = _bias(model), must_be_zero
        self.untrained = None if has_weights or bias is None else bias.clone()

    def __call__(self, model: Any, data: Any, head_settings: dict[str, Any]) -> None:
        """Each untrained bias becomes its tag's log-odds.

        Otherwise the first steps go into learning that most tags are rare, and are far too large.
        A head rehashes at every step. No softmax bounds the gradient of a drawn tag, so one that a
        stale index underrates gets a huge weight, and training can diverge.
        """
        for key, value in self.must_be_zero.items():
            if value:
                raise InputError(f"with several labels in a row, {key} must be 0; got {value}")
        if any(isinstance(head, CosineHashHead) for head in heads_in(model).values()):
            raise InputError(
                "a cosine head and its margins are for one class in a row, and these rows have "
                "several; leave `cosine` out of the head's settings"
            )
        for head in heads_in(model).values():
            head.configure(rehash_every=head_settings.get("rehash_every") or 1)
        bias, untrained = _bias(model), self.untrained
        if bias is None or untrained is None or bias.shape != untrained.shape:
            return
        tags = data.tags("train").sort().values
        is_first = tags.diff(prepend=torch.full_like(tags[:, :1], PADDING)) > 0
        counts = tags[is_first].bincount(minlength=len(bias)).double()
        odds = ((counts + 0.5) / (len(tags) + 1)).logit()
        bias.copy_(torch.where(bias == untrained.to(bias), odds.to(bias), bias))
