"""`CosineHashHead` against the dense formulas of ArcFace and CosFace."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lit_shift import CosineHashHead, HashedAdamW, HashedSGD, WTAHashHead, swap_head, targets
from lit_shift.functional import cosine_linear
from lit_shift.training import WTAHashCallback
from lit_shift.wta import layer as layers
from tests.support import DEVICE, HALF, assert_near, using_backend

pytestmark = pytest.mark.filterwarnings("ignore:.*compute all its logits")
CLASSES = 300


def make(classes=CLASSES, width=32, **settings):
    """Its rows differ in length a hundredfold."""
    head = CosineHashHead(width, classes, **{"scale": 8, **settings})
    head.weight.data *= torch.logspace(-1, 1, classes)[:, None]
    return head


def dense_logits(head, x, labels=None):
    cosines = F.normalize(x.double(), dim=-1) @ F.normalize(head.weight.double()).T
    if labels is not None:
        arc, angles = head.arc_margin, cosines.acos()
        turned = torch.where(
            angles + arc < math.pi, (angles + arc).cos(), cosines - arc * math.sin(arc)
        )
        is_label = labels[:, None] == torch.arange(head.num_classes)
        cosines = torch.where(is_label, turned - head.cos_margin, cosines)
    return head.scale * cosines


def assert_same_loss(loss, expected, *leaves):
    found, wanted = ([each, *torch.autograd.grad(each, leaves)] for each in (loss, expected))
    for a, b in zip(found, wanted, strict=True):
        assert_near(a, b, floor=0)


@pytest.mark.parametrize("mode", ["every class active", "reference", "eval", "dense"])
@pytest.mark.parametrize(("arc", "cos"), [(0.5, 0), (0, 0.35), (0.3, 0.2), (0, 0)])
def test_the_loss_equals_the_dense_formula(mode, arc, cos, monkeypatch):
    monkeypatch.setattr(layers, "CHUNK_LOGITS", 1)
    monkeypatch.setattr(layers, "MIN_CHUNK_CLASSES", 128)
    active = {"eval": 8, "dense": None}.get(mode, CLASSES)
    head = make(arc_margin=arc, cos_margin=cos, num_active=active).train(mode != "eval")
    x, y = torch.randn(5, 32), torch.tensor([0, 299, -100, 128, 7])
    x[4] = 0.1 * x[4] - 3 * F.normalize(head.weight.detach())[7]  # the margin takes it past pi
    x.requires_grad_()

    def expected():
        return F.cross_entropy(dense_logits(head, x, y), y, label_smoothing=0.1)

    with using_backend("reference" if mode == "reference" else "native"):
        assert_same_loss(head.loss(x, y, label_smoothing=0.1), expected(), x, head.weight)
        with targets(head, y):
            logits = head(x)
        assert_near(logits, dense_logits(head, x, y if head.training else None))
        if head.training:
            own = F.cross_entropy(logits, y, label_smoothing=0.1)
            assert_same_loss(own, expected(), x, head.weight)
        assert_near(head.active_logits(x, y).logits, dense_logits(head, x))


@pytest.mark.parametrize("num_active", [8, 100])
def test_the_gradients_where_few_or_most_rows_are_touched(num_active, monkeypatch):
    monkeypatch.setattr(cosine_linear, "CACHED_ELEMENTS", 5 * 32)
    head, x = make(num_active=num_active), torch.randn(4, 32, requires_grad=True)
    logits, classes, _ = head.active_logits(x)
    expected = dense_logits(head, x).gather(1, classes)
    assert_same_loss(logits.exp().sum(), expected.exp().sum(), x, head.weight)
    optimizer, before = HashedSGD(head, lr=0.1, weight_decay=0.1), head.weight.detach().clone()
    logits, classes, _ = head.active_logits(x)
    logits.sum().backward()
    optimizer.step()
    assert torch.equal((head.weight != before).any(1).nonzero()[:, 0], classes.unique())


def test_a_label_that_mixup_repeats_gets_the_margin_once():
    head, x, y = make(num_active=CLASSES), torch.randn(3, 32), torch.arange(3)
    assert_near(head.loss(x, y, mix_target=y, lam=0.3), head.loss(x, y))


@pytest.mark.parametrize(("ours", "torchs"), [(HashedSGD, "SGD"), (HashedAdamW, "AdamW")])
def test_the_hashed_optimizers_take_the_dense_steps(ours, torchs):
    head = make(num_active=CLASSES, scale=2)
    twin = copy.deepcopy(head)
    options = {"lr": 0.01, **({"momentum": 0.9} if ours is HashedSGD else {"eps": 1e-4})}
    hashed = ours(head, **options, max_grad_norm=0.5)
    dense = getattr(torch.optim, torchs)(twin.parameters(), **options)
    for x, y in zip(torch.randn(3, 4, 32), torch.randint(CLASSES, (3, 4)), strict=True):
        head.loss(x, y).backward()
        F.cross_entropy(dense_logits(twin, x, y), y).backward()
        nn.utils.clip_grad_norm_(twin.parameters(), 0.5)
        for optimizer in (hashed, dense):
            optimizer.step()
            optimizer.zero_grad()
    assert_near(head.weight, twin.weight, 1e-6)


def test_a_step_reads_and_moves_only_the_rows_that_it_touches():
    head, x, y = make(num_active=8), torch.randn(2, 32), torch.arange(2)
    optimizer = HashedSGD(head, lr=0.1, weight_decay=0.1)
    head.loss(x, y)  # hashes
    touched = copy.copy(head)
    touched.selector.index = copy.deepcopy(head.selector.index)
    rows = touched.active_logits(x, y).classes.unique()
    others = ~torch.isin(torch.arange(CLASSES), rows)
    head.weight.data[others] = torch.nan
    before = head.weight[rows].clone()
    head.loss(x, y).backward()
    assert len(head.weight.grad.factors().x) == len(rows)
    optimizer.step()
    assert head.weight[rows].isfinite().all() and (head.weight[rows] != before).any(1).all()


def test_the_choice_of_classes_ignores_the_rows_lengths():
    head = make(3000, 64, num_active=64, scale=32)
    x = F.normalize(head.weight.detach()[::10]) + 0.08 * torch.randn(300, 64)
    twin = copy.deepcopy(head)
    twin.weight.data *= 2.0 ** torch.randint(-3, 4, (3000, 1))
    drawn = head.active_logits(x)
    torch.testing.assert_close(twin.active_logits(x), drawn)
    estimate = (drawn.logits + drawn.log_weights).logsumexp(1)
    assert (estimate - dense_logits(head, x).logsumexp(1)).abs().quantile(0.95) < 0.01
    values, classes = head.topk(x, 1)
    assert (classes[:, 0] == torch.arange(0, 3000, 10)).float().mean() > 0.98
    assert_near(values, dense_logits(head, x).gather(1, classes))


@pytest.mark.parametrize(
    "options",
    [
        {"exact": True},
        {"allow": torch.arange(5)},
        {"allow": torch.arange(10).view(2, 5)},
        {"exclude": torch.arange(4)},
        {"exclude": torch.arange(200).view(2, 100)},
    ],
)
def test_every_search_gives_cosines(options):
    head, x = make(num_active=64), torch.randn(2, 32)
    values, classes = head.topk(x, 3, **options)
    assert_near(values, dense_logits(head, x).gather(1, classes))


@pytest.mark.parametrize("precision", ["float32", "autocast", "half"])
@pytest.mark.parametrize("training", [True, False])
def test_it_is_finite_at_the_corners(precision, training):
    head = make(num_active=16, scale=64).train(training)
    head.weight.data[3] = 0
    rows = head.weight.detach()
    x = torch.stack([rows[0], -rows[1], 0 * rows[2], rows[4]])
    x = x.to(torch.float32 if precision == "float32" else HALF).requires_grad_()
    head.to(HALF if precision == "half" else torch.float32)
    with torch.autocast(DEVICE, HALF, enabled=precision == "autocast"):
        loss, logits = head.loss(x, torch.arange(4)), head(x)
    loss.backward()
    assert all(t.isfinite().all() for t in (loss, logits, x.grad, head.weight.grad))
    assert logits.dtype == x.dtype and head.weight.grad[3].any() and x.grad.abs().max() < 1e3


def test_it_is_copied_scripted_grown_and_swapped_in():
    head, x = make(num_active=16).eval(), torch.randn(2, 3, 32)
    expected = dense_logits(head, x)
    for twin in (head, copy.deepcopy(head), torch.jit.script(head), torch.fx.symbolic_trace(head)):
        assert_near(twin(x), expected)
    assert_near(head.to_linear()(F.normalize(x, dim=-1)), expected)
    assert torch.equal(head.add_classes(x[0]), head.topk(x[0], 1)[1][:, 0])
    model = swap_head(nn.Sequential(nn.Linear(32, CLASSES)), cosine=True, **head.settings)
    assert list(model.state_dict()) == ["0.weight"] and model[0].settings == head.settings


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: make(scale=0), "scale must be above 0"),
        (lambda: make(arc_margin=28.6), "in radians"),
        (lambda: make().configure(cos_margin="0.3"), "must be a number"),
        (lambda: make().loss(torch.ones(1, 32), torch.ones(1, CLASSES)), "needs class indices"),
        (lambda: swap_head(nn.Linear(4, 4), scale=3), "set cosine to true"),
        (lambda: swap_head(nn.Linear(4, 4), cosine="no"), "True or False"),
        (lambda: swap_head(nn.Conv2d(4, 4, 1), cosine=True), "is a convolution"),
        (lambda: swap_head(WTAHashHead(4, 4), cosine=True), "plain head already"),
        (lambda: WTAHashCallback(cosine=True), "in the module's __init__"),
    ],
)
def test_bad_arguments(call, cause):
    with pytest.raises(ValueError, match=cause):
        call()
