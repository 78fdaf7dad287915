"""The sampled loss: its estimates, what it trains, and `active_logits`."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from lit_shift import HashedAdamW, WTAHashHead
from tests.support import DEVICE, HALF, assert_near, using_backend

CLASSES = 400


def uncertain(**settings):
    """A head whose logits have a deviation of about 1.5, and features far from the origin."""
    head, x = WTAHashHead(32, CLASSES, **{"num_active": 48, **settings}), torch.randn(4, 32) + 1
    nn.init.normal_(head.weight, std=0.15)
    nn.init.normal_(head.bias)
    return head, x, torch.randint(CLASSES, (4,))


def distance(actual, expected):
    return ((actual - expected).norm() / expected.norm()).item()


@pytest.mark.parametrize("scores", ["good", "useless", "opposite"])
@pytest.mark.parametrize("num_sampled", [None, 8, 48])
def test_the_estimates_mean_is_the_exact_normaliser(scores, num_sampled):
    head, x, y = uncertain(num_sampled=num_sampled, rehash_every=10)
    head.active_logits(x)
    for parameter in head.parameters():  # behind the index's back
        stale = {"useless": parameter[torch.randperm(CLASSES)], "opposite": -parameter}
        parameter.data.copy_(stale.get(scores, parameter))
    logits, classes, log_weights = head.active_logits(x.expand(4000, -1, -1), y.expand(4000, -1))
    dense = head.to_linear()(x)
    assert_near(logits, dense.expand(4000, -1, -1).gather(2, classes))
    assert (log_weights[classes == y[:, None]] == 0).sum() == 4000 * 4
    ratios = ((logits + log_weights).logsumexp(2) - dense.logsumexp(1)).exp()
    error = ratios.std(0) / 4000**0.5
    assert ((ratios.mean(0) - 1).abs() < 4 * error).all() and (error < 0.05).all()


def test_good_scores_lower_the_variance():
    head, x, _ = uncertain()
    logits, _, log_weights = head.active_logits(x.expand(500, -1, -1))
    dense = head.to_linear()(x)
    uniform = dense.softmax(1).std(1) * CLASSES / 48**0.5
    assert ((logits + log_weights).logsumexp(2).std(0) / uniform).mean() < 0.6


def options_for(case, y):
    weight, other = torch.rand(CLASSES) * 2, torch.randint(CLASSES, y.shape)
    mixed = 0.7 * F.one_hot(y, CLASSES) + 0.3 * F.one_hot(other, CLASSES)
    return {
        "plain": (y, {}),
        "weights and smoothing": (y, {"weight": weight, "label_smoothing": 0.4}),
        "mixup": (mixed, {"label_smoothing": 0.1}),
        "teacher": (torch.randn(len(y), CLASSES).softmax(1), {"weight": weight}),
    }[case]


@pytest.mark.parametrize("way", ["loss", "cross_entropy"])
@pytest.mark.parametrize("case", ["plain", "weights and smoothing", "mixup", "teacher"])
def test_on_average_loss_and_gradients_are_the_dense_ones(case, way):
    head, x, y = uncertain(num_active=96)
    target, options = options_for(case, y)
    leaves = x.requires_grad_(), head.weight, head.bias
    expected = F.cross_entropy(head.to_linear()(x), target, **options)
    many, target = x.repeat(1500, 1), torch.cat([target] * 1500)
    if way == "loss":
        actual = head.loss(many, target, **options)
    else:
        actual = F.cross_entropy(head(many), target, **options)
    assert abs(actual - expected) < (0.07 if case == "teacher" else 0.03)
    grads = [torch.autograd.grad(loss, leaves) for loss in (actual, expected)]
    assert max(map(distance, *grads)) < 0.05
    # The label's gradient must not hide the small ones.
    small = grads[1][2].abs() < grads[1][2].abs().median()
    assert distance(grads[0][2][small], grads[1][2][small]) < 0.2


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
def test_with_every_class_active_soft_targets_give_cross_entropy(training, reduction):
    head, x, _ = uncertain(num_active=CLASSES)
    a, b = torch.randn(2, 4, CLASSES).softmax(2)
    options = {"weight": torch.rand(CLASSES), "label_smoothing": 0.1, "reduction": reduction}
    expected = F.cross_entropy(head.to_linear()(x), 0.3 * a + 0.7 * b, **options)
    actual = head.train(training).loss(x, a, mix_target=b, lam=0.3, **options)
    torch.testing.assert_close(actual, expected)


def test_a_users_cross_entropy_is_the_heads_loss_in_16_bits_too():
    head, x, y = uncertain()
    head.bias.data -= 20  # where 16 bits round coarsely
    with torch.autocast(DEVICE, HALF):
        theirs = F.cross_entropy(head(x), y)
    head.samples_seen = 0
    ours = head.loss(x, y)
    assert abs(theirs - ours) < 0.1
    grads = [torch.autograd.grad(loss, head.bias)[0] for loss in (theirs, ours)]
    assert distance(*grads) < 0.05 and torch.equal(grads[0].sign(), grads[1].sign())


def test_the_seed_and_the_samples_seen_fix_the_draws():
    head, x, y = uncertain()
    copies = [copy.deepcopy(head) for _ in range(3)]
    first = head.active_logits(x, y)
    torch.manual_seed(1)
    with using_backend("reference"):
        torch.testing.assert_close(copies[0].active_logits(x, y), first)
    copies[1].configure(seed=1)
    assert not torch.equal(copies[1].active_logits(x, y).classes, first.classes)
    copies[2].samples_seen = head.samples_seen
    second = head.active_logits(x, y)
    assert not torch.equal(second.classes, first.classes)
    assert torch.equal(copies[2].active_logits(x, y).classes, second.classes)


@pytest.mark.parametrize("settings", [{"num_sampled": 0}, {"scoring": "votes"}])
def test_without_sampling_the_softmax_covers_the_active_classes(settings):
    head, x, y = uncertain(**settings)
    logits, classes, log_weights = head.active_logits(x, y)
    head.samples_seen, places = 0, (classes == y[:, None]).int().argmax(1)
    assert not log_weights.any()
    expected = F.cross_entropy(logits, places, label_smoothing=0.1)
    torch.testing.assert_close(head.loss(x, y, label_smoothing=0.1), expected)


@pytest.mark.parametrize("leading", [(), (0,), (2, 3)])
def test_active_logits_take_any_number_of_labels_and_are_exact_in_eval_mode(leading):
    head, x = uncertain(num_active=6)[0], torch.randn(*leading, 32)
    labels = F.pad(torch.randint(CLASSES, (*leading, 8)), (0, 1), value=-100)
    for target, count in ((None, 6), (labels[..., 0], 6), (labels[..., :0], 6), (labels, 12)):
        active = head.active_logits(x, target)
        assert all(tensor.shape == (*leading, count) for tensor in active)
    certain = active.classes.masked_fill(active.log_weights > 0, -1)
    assert (certain[..., None, :] == labels[..., :8, None]).any(-1).all()
    logits, classes, log_weights = head.eval().active_logits(x, labels)
    assert torch.equal(logits, head(x)) and not log_weights.any()
    assert (classes == torch.arange(CLASSES)).all()


@pytest.mark.slow
@pytest.mark.cpu_kernels
def test_uncertain_labels_train_as_a_dense_layer_does_but_not_without_sampling():
    truth, steps = nn.Linear(32, 600).requires_grad_(False), 150
    truth.weight.normal_(0, 0.2)
    truth.bias.copy_(-torch.arange(1.0, 601).log())
    x = torch.randn(steps + 8, 256, 32)
    y = truth(x).softmax(2).flatten(0, 1).multinomial(1).view(x.shape[:2])

    def perplexity(**settings):
        torch.manual_seed(0)
        head = WTAHashHead(32, 600, **settings)
        optimizer = HashedAdamW(head, 0.05, weight_decay=0.3)
        schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, steps)
        for step in range(steps):
            head.loss(x[step], y[step]).backward()
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
        return head.eval().loss(x[steps:], y[steps:]).exp()

    dense = perplexity()
    assert perplexity(num_active=32) < 1.03 * dense
    assert perplexity(num_active=32, num_sampled=0) > 1.3 * dense


def test_inference_within_a_step_does_not_change_the_training():
    first, x, y = uncertain(rehash_every=2)
    second = copy.deepcopy(first)
    for head in (first, second):
        optimizer = HashedAdamW(head, 0.1)
        for _ in range(4):
            head.loss(x, y).backward()
            if head is second:
                head.topk(x, 3)
            optimizer.step()
            optimizer.zero_grad()
    assert_near(first.weight, second.weight, 1e-6)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("way", ["loss", "cross_entropy"])
def test_activation_checkpointing_keeps_the_draws(reentrant, way):
    first, _, y = uncertain(rehash_every=2)
    second, x = copy.deepcopy(first), torch.randn(3, 4, 32, requires_grad=True)
    for head, run in ((first, lambda f, *a, **_: f(*a)), (second, checkpoint)):
        if way == "loss":
            losses = [run(head.loss, part, y, use_reentrant=reentrant) for part in x]
        else:
            losses = [F.cross_entropy(run(head, p, use_reentrant=reentrant), y) for p in x]
        sum(losses).backward()
    assert first.samples_seen == second.samples_seen == 12
    assert_near(first.weight.grad, second.weight.grad, 1e-6)


def test_a_recomputation_on_other_features_is_an_error():
    head, x, y = uncertain()

    def loss(x):
        return head.active_logits(F.dropout(x), y).logits.square().sum()

    with pytest.raises(RuntimeError, match="keep preserve_rng_state"):
        checkpoint(loss, x, use_reentrant=False, preserve_rng_state=False).backward()
