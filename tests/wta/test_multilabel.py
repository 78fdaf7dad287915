"""`multilabel_loss` against `binary_cross_entropy_with_logits` of the dense layer."""

import pytest
import torch
import torch.nn.functional as F

from lit_shift import HashedSGD, WTAHashHead
from lit_shift.wta import layer as layers

CLASSES = 300
LABELS = torch.tensor([[0, 299, 7], [5, -100, 5], [-100, -100, -100], [-100, 0, -100]])


def dense_terms(head, x, labels, pos_weight=None):
    hot = (labels[..., None] == torch.arange(CLASSES)).any(-2).to(x.dtype)
    weight = None if pos_weight is None else torch.as_tensor(pos_weight)
    logits = F.linear(x, head.weight, head.bias)
    return F.binary_cross_entropy_with_logits(logits, hot, pos_weight=weight, reduction="none")


def with_gradients(loss, head, x):
    return loss, *torch.autograd.grad(loss.sum(), (x, head.weight, head.bias))


@pytest.mark.parametrize("mode", ["every class active", "eval", "dense"])
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("pos_weight", [None, 3.0, torch.linspace(0, 4, CLASSES)])
def test_it_equals_the_dense_formula(mode, reduction, pos_weight, monkeypatch):
    monkeypatch.setattr(layers, "CHUNK_LOGITS", 1)
    monkeypatch.setattr(layers, "MIN_CHUNK_CLASSES", 128)
    active = {"every class active": CLASSES, "eval": 8, "dense": None}[mode]
    head = WTAHashHead(32, CLASSES, num_active=active).train(mode != "eval")
    x, labels = torch.randn(2, 2, 32, requires_grad=True), LABELS.view(2, 2, 3)
    terms = dense_terms(head, x, labels, pos_weight)
    expected = terms.sum(-1) if reduction == "none" else getattr(terms, reduction)()
    loss = head.multilabel_loss(x, labels, reduction=reduction, pos_weight=pos_weight)
    torch.testing.assert_close(with_gradients(loss, head, x), with_gradients(expected, head, x))


@pytest.mark.parametrize("width", [0, 3, 40])
def test_the_estimate_is_unbiased_for_lists_of_any_width(width):
    head, draws = WTAHashHead(32, CLASSES, num_active=16), 4000
    torch.nn.init.normal_(head.bias, -4)
    x = (2 * torch.randn(1, 32)).repeat(draws, 1).requires_grad_()
    labels = torch.randint(CLASSES, (1, width)).expand(draws, -1)
    losses = head.multilabel_loss(x, labels, reduction="none", pos_weight=0.1)
    expected = dense_terms(head, x[:1], labels[:1], 0.1).sum()
    found = torch.column_stack([losses, torch.autograd.grad(losses.sum(), x)[0]])
    wanted = torch.cat([expected[None], torch.autograd.grad(expected, x)[0][0]])
    assert ((found.mean(0) - wanted).abs() < 4.5 * found.std(0) / draws**0.5).all()
    assert 0 < losses.std() < expected / 2


def test_it_learns_tags_under_autocast():
    head, x = WTAHashHead(32, CLASSES, num_active=16), torch.randn(4, 32)
    optimizer = HashedSGD(head, lr=0.1)
    torch.nn.init.constant_(head.bias, -5)
    for _ in range(20):
        with torch.autocast(x.device.type, torch.bfloat16):
            loss = head.multilabel_loss(x.bfloat16(), LABELS, reduction="sum")
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    assert loss.dtype == torch.float32
    assert (head(x) > 0).nonzero().tolist() == [[0, 0], [0, 7], [0, 299], [1, 5], [3, 0]]


@pytest.mark.parametrize("training", [True, False])
def test_an_empty_batch_and_a_masked_class(training):
    head = WTAHashHead(32, CLASSES, num_active=CLASSES).train(training)
    head.bias.data[1] = -torch.inf
    assert head.multilabel_loss(torch.randn(0, 32), LABELS[:0], reduction="sum") == 0
    assert head.multilabel_loss(torch.randn(4, 32), LABELS).isfinite()


@pytest.mark.cpu_kernels  # a GPU asserts on the device
@pytest.mark.parametrize(
    ("labels", "options", "error", "cause"),
    [
        (LABELS[:, 0], {}, ValueError, r"shape \[4, n\], got \[4\]"),
        (LABELS.clamp(min=-1), {}, ValueError, "got -1"),
        (LABELS.abs() + 1, {}, ValueError, "got 300"),
        (torch.zeros(4, CLASSES), {}, TypeError, "integer class indices"),
        ([[1], [2, 3], [], []], {}, TypeError, "padded with -100"),
        (LABELS, {"reduction": "max"}, ValueError, "reduction"),
        (LABELS, {"pos_weight": torch.ones(3)}, ValueError, "pos_weight"),
    ],
)
def test_bad_arguments(labels, options, error, cause):
    with pytest.raises(error, match=cause):
        WTAHashHead(32, CLASSES).multilabel_loss(torch.randn(4, 32), labels, **options)
