"""A user's own cross-entropy of `head(x)` is `head.loss`."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from timm.loss import LabelSmoothingCrossEntropy, SoftTargetCrossEntropy
from torch import nn
from torch.utils.checkpoint import checkpoint

from lit_shift import CosineHashHead, HashedAdamW, WTAHashHead, swap_head, targets
from lit_shift.functional.row_grad import RowGrad
from tests.support import DEVICE, HALF, KERNELS, assert_near

reads_logits = pytest.mark.filterwarnings("ignore:.*compute all its logits")
CLASSES = 200


def assert_hashed(*heads):
    assert all(head.samples_seen and not head.selector.has_warned for head in heads)


def mixed(y):
    return 0.7 * F.one_hot(y, CLASSES) + 0.3 * F.one_hot(y + 9, CLASSES)


def weights():
    return torch.linspace(0.5, 2, CLASSES)


def criterion(**options):
    return lambda z, y: nn.CrossEntropyLoss(weights(), **options)(z, y)


# Each loss, and the target and the options with which `head.loss` is the same.
LOSSES = {
    "plain": (F.cross_entropy, {}),
    "module": (
        criterion(ignore_index=2, label_smoothing=0.2, reduction="sum"),
        {"weight": weights, "ignore_index": 2, "label_smoothing": 0.2, "reduction": "sum"},
    ),
    "soft": (lambda z, y: criterion()(z, mixed(y)), {"weight": weights, "target": mixed}),
    "classes on dimension 1": (lambda z, y: F.cross_entropy(z.view(2, 3, -1).mT, y.view(2, 3)), {}),
    "nll_loss": (lambda z, y: F.nll_loss(z.view(2, 3, -1).log_softmax(2).flatten(0, 1), y), {}),
    "timm's smoothing": (LabelSmoothingCrossEntropy(0.2), {"label_smoothing": 0.2}),
    "timm's soft targets": (lambda z, y: SoftTargetCrossEntropy()(z, mixed(y)), {"target": mixed}),
}


def value_and_grads(loss, x, layer):
    return [loss, *torch.autograd.grad(loss, (x, *layer.parameters()))]


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize("mode", ["lookup", "votes", "autocast"])
def test_it_has_the_value_and_the_gradients_of_the_heads_loss(name, mode):
    head = WTAHashHead(16, CLASSES, num_active=24, scoring="votes" if mode == "votes" else "lookup")
    twin, x, y = copy.deepcopy(head), torch.randn(6, 16, requires_grad=True), torch.arange(6)
    (loss, options), _optimizer = LOSSES[name], HashedAdamW(head)
    target = options.get("target", lambda y: y)(y)
    options = {k: v() if callable(v) else v for k, v in options.items() if k != "target"}
    with torch.autocast(DEVICE, HALF, enabled=mode == "autocast"):
        found, expected = loss(head(x), y), twin.loss(x, target, **options)
        assert found.dtype == loss(head.to_linear()(x), y).dtype
    grads = value_and_grads(found, x, head)
    for a, b in zip(grads, value_and_grads(expected, x, twin), strict=True):
        assert_near(a, b, 2e-2 if mode == "autocast" else 2e-5, floor=0)
    assert head.samples_seen == 6
    assert_hashed(head)
    assert isinstance(grads[2], RowGrad)  # and so no dense gradient was made on the way


def test_a_step_builds_nothing_of_the_size_of_the_logits():
    head, x, y = WTAHashHead(32, 20_000, num_active=64), torch.randn(512, 32), torch.arange(512)
    optimizer, scaler = HashedAdamW(head), torch.amp.GradScaler(DEVICE)
    with torch.profiler.profile(profile_memory=True) as recording:
        for _ in range(2):
            logits = 5 * (head(x) / 5).tanh()
            loss = 0.3 * F.cross_entropy(logits, y) + 0.7 * F.cross_entropy(logits, y + 1)
            scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        for foreach in (None, True):
            nn.utils.clip_grad_norm_(head.parameters(), 0.1, foreach=foreach)
        scaler.step(optimizer)
    events = recording.profiler.kineto_results.events()
    assert_hashed(head)
    if KERNELS == "cpu":  # at this size, the scratch of a GPU's scan is larger than the logits
        assert 0 < max(e.nbytes() for e in events if e.name() == "[memory]") < 512 * 20_000
    ran = {event.name().removeprefix("lit_shift_kernels::") for event in events}
    assert "sparse_adamw" in ran and "sparse_weight_grad" not in ran


@reads_logits
@pytest.mark.parametrize("first", ["loss", "reading"])
def test_a_loop_that_reads_its_logits_still_has_a_hashed_loss(first):
    head, x, y = WTAHashHead(16, CLASSES, num_active=8), torch.randn(3, 16), torch.arange(3)
    expected, logits = head.to_linear()(x), head(x)
    loss = F.cross_entropy(logits, y) if first == "loss" else None
    assert (logits.detach().cpu().numpy().argmax(1) == expected.argmax(1).cpu().numpy()).all()
    (loss or F.cross_entropy(logits, y)).backward()
    assert head.weight.grad.any(1).sum() <= 24


@reads_logits
@pytest.mark.parametrize(
    "loss",
    [
        lambda z, y: F.cross_entropy(z.detach(), y) + z.sum(),
        lambda z, y: -(z.softmax(1) * z.log_softmax(1)).sum(1).mean(),
        lambda z, y: F.kl_div(z.log_softmax(1), mixed(y), reduction="batchmean"),
        lambda z, y: F.cross_entropy(z.masked_fill_(weights() > 1, -torch.inf), y),
        lambda z, y: F.cross_entropy(z[:, :50], y),
        lambda z, y: F.cross_entropy(-z, y),
        lambda z, y: F.cross_entropy(z.T, torch.arange(CLASSES) % 3),
        lambda z, y: F.nll_loss(z, y),
        lambda z, y: (z.log_softmax(1) * mixed(y)).sum(),
        lambda z, y: z.log_softmax(1).gather(1, y.expand(3, 3)).sum(),
        lambda z, y: z.log_softmax(1).mean(1).sum(),
    ],
)
def test_what_is_no_cross_entropy_of_all_classes_is_exact(loss):
    head, x = WTAHashHead(16, CLASSES, num_active=4), torch.randn(3, 16, requires_grad=True)
    found = [
        value_and_grads(loss(m(x), torch.arange(3)), x, head) for m in (head, head.to_linear())
    ]
    torch.testing.assert_close(*found)


@reads_logits
@pytest.mark.cpu_kernels
def test_weights_of_both_signs_are_no_soft_targets():
    head, x, signed = (
        WTAHashHead(16, CLASSES, num_active=4),
        torch.randn(3, 16),
        torch.randn(3, CLASSES),
    )
    assert_near(*((m(x).log_softmax(1) * signed).sum(1) for m in (head, head.to_linear())))


@pytest.mark.parametrize("change", [lambda z: z * 8, lambda z: z / 2 + 9 * weights()])
def test_the_draws_follow_a_scale_and_a_shift(change):
    """They are then as good as those of a layer that has both in its parameters."""
    head, x = WTAHashHead(32, CLASSES, num_active=32), torch.randn(1, 32).expand(2000, -1)
    folded, y = copy.deepcopy(head), torch.zeros(2000, dtype=torch.int64)
    folded.bias.data = change(head.bias.data)
    folded.weight.data *= change(torch.ones(CLASSES))[0] - change(torch.zeros(CLASSES))[0]
    losses = F.cross_entropy(change(head(x)), y, reduction="none")
    assert losses.std() < 1.2 * folded.loss(x, y, reduction="none").std()
    assert abs(losses.mean() - folded.eval().loss(x[0], y[0])) < 0.03


def test_a_set_of_more_labels_than_fit_is_sampled_without_bias():
    head, x = WTAHashHead(16, CLASSES, num_active=24), torch.randn(1, 16).expand(8, -1)
    target = (torch.arange(CLASSES) < 40) * weights().expand(8, -1)
    (expected,) = torch.autograd.grad(F.cross_entropy(head.to_linear()(x), target), head.bias)
    grads = [torch.autograd.grad(F.cross_entropy(head(x), target), head.bias) for _ in range(200)]
    grads = torch.stack([each for (each,) in grads])
    assert (grads.mean(0) - expected).norm() < 0.15 * expected.norm() and grads.abs().max() < 10


def test_a_convolutions_classes_are_on_dimension_1():
    dense, x = nn.Conv2d(8, CLASSES, 1), torch.randn(2, 8, 3, 2, requires_grad=True)
    head, y = swap_head(dense, num_active=CLASSES), torch.arange(12).view(2, 3, 2)
    found = [value_and_grads(F.cross_entropy(m(x), y), x, head) for m in (head, dense)]
    torch.testing.assert_close(*found)
    assert_hashed(head)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("inside", ["the head", "the loss too"])
def test_activation_checkpointing(reentrant, inside):
    def grads(run):
        model, x = copy.deepcopy(original), features.clone().requires_grad_()

        def loss(z):
            return F.cross_entropy(z, y) + LabelSmoothingCrossEntropy()(z, y + 1)

        if inside == "the head":
            loss(run(lambda x: model(x).tanh(), x)).backward()
        else:
            run(lambda x: loss(model(x).tanh()).square(), x).backward()
        assert model[1].samples_seen == 6
        assert_hashed(model[1])
        return x.grad, [p.grad for p in model.parameters()]

    original = nn.Sequential(nn.Linear(16, 16), WTAHashHead(16, CLASSES, num_active=8))
    features, y = torch.randn(3, 16), torch.arange(3)
    expected = grads(lambda function, x: function(x))
    torch.testing.assert_close(grads(partial(checkpoint, use_reentrant=reentrant)), expected)


@pytest.mark.parametrize("compiled", ["the model", "the loss too"])
def test_torch_compile(compiled):
    def forward(model, x):
        return model(x.sin())[:, 1:].float() / 2

    def loss(model, x, forward=forward):
        return F.cross_entropy(forward(model, x).reshape(-1, CLASSES), labels)

    torch.compiler.reset()
    labels = torch.arange(4)
    model = nn.Sequential(nn.Linear(16, 16), WTAHashHead(16, CLASSES, num_active=8))
    twin, x = copy.deepcopy(model), torch.randn(2, 3, 16, requires_grad=True)
    fast = torch.compile(loss, backend="aot_eager")
    if compiled == "the model":
        fast = partial(loss, forward=torch.compile(forward, backend="aot_eager"))
    for _ in range(2):
        found = value_and_grads(fast(model, x), x, model)
        torch.testing.assert_close(found, value_and_grads(loss(twin, x), x, twin))
    assert_hashed(model[1])


@pytest.mark.parametrize("num_active", [24, None])
def test_a_margin_comes_with_cross_entropy_and_needs_targets_before_another_loss(num_active):
    head = CosineHashHead(16, CLASSES, scale=8, num_active=num_active)
    x, y, smoothed = (
        torch.randn(6, 16, requires_grad=True),
        torch.arange(6),
        LOSSES["timm's smoothing"],
    )
    heads = [copy.deepcopy(head) for _ in range(4)]
    expected = value_and_grads(head.loss(x, y, label_smoothing=0.2), x, head)
    losses = [F.cross_entropy(heads[0](x), y, label_smoothing=0.2)]
    with targets(nn.ModuleList(heads[1:3]), y):
        losses += [
            F.cross_entropy(heads[1](x), y, label_smoothing=0.2),
            smoothed[0](heads[2](x), y),
        ]
    for loss, each in zip(losses, heads, strict=False):
        torch.testing.assert_close(value_and_grads(loss, x, each), expected)
    for loss in (smoothed[0], lambda z, y: F.cross_entropy(z / 2, y)):
        with pytest.raises(ValueError, match=r"inside lit_shift\.targets"):
            loss(heads[3](x), y)
