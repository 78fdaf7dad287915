"""The batch's shared pool: its estimate, its probe, and the losses that take it."""

import contextlib
import copy
import io
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from lightning.pytorch.plugins import HalfPrecision, Precision
from timm.loss import LabelSmoothingCrossEntropy, SoftTargetCrossEntropy
from torch import nn
from torch.utils.checkpoint import checkpoint

from lit_shift import CosineHashHead, HashedAdamW, HashedSGD, WTAHashHead, swap_head
from lit_shift.functional.row_grad import RowGrad
from lit_shift.wta.losses.active import Active, Choice
from lit_shift.wta.selection.diagnostics import diagnose
from lit_shift.wta.selection.planner import Step
from lit_shift.wta.selection.pool import CERTAIN, Pool, beside_labels, with_labels
from lit_shift.wta.selection.probe import Affine, Probe
from lit_shift.wta.selection.selector import index_state, load_index_state
from tests.support import OpLog, assert_near
from tests.training.test_device import Literals, Traffic

pytestmark = pytest.mark.cpu_kernels
CLASSES, WIDTH, BATCH = 16_384, 64, 24
TRUE = {torch.float16: "16-true", torch.bfloat16: "bf16-true"}


def batch(size=BATCH):
    return torch.randn(size, WIDTH) / 2, (CLASSES ** torch.rand(size)).long() - 1


def watched(head):
    """A list that gets each step's active logits."""
    seen = []
    head.selector.register_hook(lambda layer, x, active: seen.append(active))
    return seen


def are_pooled(seen):
    return [len(active.drawn) == 1 for active in seen]


@settings(max_examples=6)
@given(st.integers(0, 99), st.sampled_from([60, 400, 500]), st.floats(0, 3))
def test_the_weights_make_any_sum_unbiased(seed, draws, skew):
    torch.manual_seed(seed)
    made = Pool(torch.randn(500).mul(skew).exp(), torch.zeros(501).long())
    made.spread(draws)
    labels, totals = torch.tensor([0, 77, 77, 499]), torch.zeros(3, 500)
    for turn in range(400):
        pool = made.draw(draws, seed + turn)
        assert (pool.drawn.diff() > 0).all() and pool.drawn.size(1) == draws
        joined = [with_labels(pool, labels, keeps_size) for keeps_size in (False, True)]
        choices = *joined, beside_labels(pool, labels[:2, None])
        for total, choice in zip(totals, choices, strict=True):
            active = Active(None, *choice)
            total.index_add_(0, active.classes[-1], active.log_weights[-1].exp() / 400)
    chances = made.ends.diff() / CERTAIN
    assert ((totals - 1).abs() <= 5 / 400 / chances).all()  # far nearer than random draws come
    assert_near(torch.cat([totals[:2, labels].flatten(), totals[2:, 77]]), torch.ones(9))


def for_each_sample(active):
    """As the scan gives them. Of a class with two columns, the one that counts comes first."""
    classes, log_weights = (
        t.expand_as(active.logits).flip(1) for t in (active.classes, active.log_weights)
    )
    classes, order = classes.sort(stable=True)
    return Choice(classes, log_weights.gather(1, order))


def hooked(logits):
    logits.register_hook(lambda grad: grad + 0)
    return logits


SHIFT = torch.linspace(-1, 1, CLASSES, device="cpu").requires_grad_()
WEIGHT = SHIFT.detach().cos()


def soft(y):
    return F.one_hot(y.abs(), CLASSES) * 0.6 + F.one_hot(y.abs().roll(1), CLASSES) * 0.3 + 6e-6


LOSSES = {
    "options": lambda h, x, y: h.loss(x, y, weight=WEIGHT, label_smoothing=0.1),
    "mixup": lambda h, x, y: h.loss(x, y, mix_target=y.roll(1), lam=0.3, reduction="none"),
    "several labels": lambda h, x, y: h.multilabel_loss(
        x, torch.stack([y, y.roll(1)], 1), pos_weight=WEIGHT
    ),
    "lazy": lambda h, x, y: F.cross_entropy(h(x), y, reduction="none"),
    "soft": lambda h, x, y: h.loss(x, soft(y), weight=WEIGHT, label_smoothing=0.1),
    "shifted": lambda h, x, y: F.cross_entropy((h(x) / 2 + SHIFT).tanh(), y),
    "a hook on the logits": lambda h, x, y: F.cross_entropy(hooked(h(x)), y),
    "timm's smoothing": lambda h, x, y: LabelSmoothingCrossEntropy()(h(x), y.abs()),
    "timm's soft targets": lambda h, x, y: SoftTargetCrossEntropy()(h(x), soft(y)),
}


@pytest.mark.parametrize(
    ("name", "cosine"), [*((name, False) for name in LOSSES), *((n, True) for n in [*LOSSES][:4])]
)
def test_a_loss_of_a_pool_is_that_of_the_same_classes_for_each_sample(name, cosine):
    head = CosineHashHead(WIDTH, CLASSES, scale=4) if cosine else WTAHashHead(WIDTH, CLASSES)
    twin, (x, y), seen = copy.deepcopy(head), batch(), watched(head)
    y[3], y[4:8] = -100, 1
    if not cosine:
        head.bias.data[1] = twin.bias.data[1] = 6  # so these labels are in the pool too
    twin.selector.choose = lambda *_, **__: for_each_sample(seen[0])
    results = []
    for each in (head, twin):
        loss = LOSSES[name](each, x.requires_grad_(), y)
        inputs = x, *each.parameters(), SHIFT
        results.append([loss, *torch.autograd.grad(loss.sum(), inputs, materialize_grads=True)])
    assert are_pooled(seen) == [True]
    for found, expected in zip(*results, strict=True):
        assert_near(found, expected, 1e-4, floor=1e-9)
    if not cosine:  # whose margins are for training alone
        assert_near(results[0][0], LOSSES[name](head.eval(), x, y), 0.03)


@pytest.mark.parametrize("kind", ["linear", "convolution", "cosine"])
@pytest.mark.parametrize("make", [HashedAdamW, lambda head: HashedSGD(head, 0.1, 0.9, 0.01)])
def test_the_optimizers_take_its_factors_as_they_take_the_dense_gradient(kind, make):
    layer = nn.Conv2d(WIDTH, CLASSES, 1) if kind == "convolution" else nn.Linear(WIDTH, CLASSES)
    options = {"cosine": True, "scale": 4} if kind == "cosine" else {}
    head = swap_head(nn.Sequential(layer), **options)[0]
    twin, before, seen = copy.deepcopy(head), head.weight.detach().clone(), watched(head)
    data = [batch(), batch()]
    for each in (head, twin):
        optimizer = make(each)
        for x, y in data:
            each.loss(x, y).backward()
        assert isinstance(each.weight.grad, RowGrad) and each.weight.grad.factors()
        if each is twin:
            each.weight.grad.densified()
        optimizer.step()
    assert_near(head.weight, twin.weight)
    moved = (head.weight != before).flatten(1).any(1).nonzero()[:, 0]
    assert torch.equal(moved, torch.cat([active.classes.flatten() for active in seen]).unique())


@pytest.mark.parametrize("autocast", [False, True])
def test_it_takes_bfloat16(autocast):
    head, (x, y) = WTAHashHead(WIDTH, CLASSES), batch()
    exact, seen = F.cross_entropy(F.linear(x, head.weight, head.bias), y), watched(head)
    if not autocast:
        head, x = head.bfloat16(), x.bfloat16()
    optimizer = HashedAdamW(head)
    with torch.autocast("cpu", enabled=autocast):
        loss = F.cross_entropy(head(x), y)
    loss.backward()
    optimizer.step()
    assert are_pooled(seen) == [True] and abs(loss - exact) < 0.07


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_labels_make_a_pool_no_larger_and_one_that_repeats_gets_its_whole_gradient(dtype):
    head, x = WTAHashHead(WIDTH, CLASSES, dtype=dtype), torch.ones(2048, WIDTH, dtype=dtype) / 8
    seen = watched(head)
    head.loss(x, torch.full([2048], 7)).backward()
    assert_near(head.weight.grad[7].float() * 8, -torch.ones(WIDTH), 0.01)
    assert head.bias.grad[7].item() == pytest.approx(-1, abs=0.01)
    head.float().loss(x.float(), torch.arange(2048) // 2)
    assert are_pooled(seen) == [True, True] and seen[1].logits.size(1) < 1024


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_gets_the_same_pool(reentrant):
    head, (x, y) = WTAHashHead(WIDTH, CLASSES), batch()
    twin = copy.deepcopy(head)
    checkpoint(head.loss, x.requires_grad_(), y, use_reentrant=reentrant).backward()
    twin.loss(x, y).backward()
    assert torch.equal(head.weight.grad, twin.weight.grad)
    assert torch.equal(head.selector.planner.pool.counts, twin.selector.planner.pool.counts)


def test_the_probe_measures_the_distance_to_the_exact_softmax(monkeypatch):
    monkeypatch.setattr("lit_shift.wta.layer.CHUNK_LOGITS", 1)
    layer, (x, y) = WTAHashHead(WIDTH, CLASSES).layer, batch()
    shift = SHIFT.detach().index_fill(0, torch.arange(1024, 3000), -torch.inf)
    classes = torch.cat([y, torch.arange(0, CLASSES, 9)]).unique()[None]
    log_weights = torch.rand(classes.shape)
    logits = (7 * layer.dense(x).detach() + shift).scatter(1, y[:, None], -torch.inf)
    inside = (logits[:, classes[0]] + log_weights).softmax(1)
    estimate = torch.zeros_like(logits).index_copy(1, classes[0], inside)
    expected = (estimate - logits.softmax(1)).square().sum(1).sqrt().mean().item()
    with torch.no_grad():
        found = (
            Probe(layer, x, y[:, None], Affine(7, shift)).error(Choice(classes, log_weights)).item()
        )
    assert found == pytest.approx(expected, rel=1e-3)


def test_the_scan_has_the_steps_just_while_samples_have_rivals_of_their_own():
    head = WTAHashHead(WIDTH, CLASSES, rehash_every=1)
    seen, rows = watched(head), F.normalize(head.weight.detach())
    for has_rivals, steps in ((False, 4), (True, 4), (False, 40)):
        for _ in range(steps):
            x, y = batch()
            x[: 12 * has_rivals] = 30 * rows[torch.randint(CLASSES, (12 * has_rivals,))]
            head.loss(x, y)
    pooled = are_pooled(seen)
    assert pooled[:8] == [True] * 4 + [False] * 4 and all(pooled[-8:])
    assert seen[4].classes.size(1) == 256


def test_a_scan_that_misses_the_rivals_takes_more_classes_and_then_all_until_they_are_gone():
    head = WTAHashHead(WIDTH, CLASSES, rehash_every=2, num_hashes=1)
    seen = watched(head)
    for scale in (100,) * 12 + (0.1,) * 90:
        x, y = batch(64)
        head.loss(scale * x, y)
    sizes = [active.classes.size(1) for active in seen]
    assert sizes[0] == 256 < sizes[1] < CLASSES and CLASSES in sizes[:12] and sizes[-1] < 1000
    exact = seen[sizes.index(CLASSES)]
    assert not exact.log_weights.any() and len(exact.classes) == 1


def test_the_draws_follow_the_labels_and_a_trained_layers_own_preferences():
    head = WTAHashHead(WIDTH, CLASSES, rehash_every=1)
    head.bias.data[-300:] += 8
    seen = watched(head)
    head.loss(batch(1000)[0], torch.randint(200, (1000,)))
    head.loss(batch()[0], torch.full((BATCH,), 5000))
    chances = head.selector.planner.pool.ends.diff().double()
    assert min(chances[:200].mean(), chances[-300:].mean()) > 10 * chances[200:-300].mean()
    assert are_pooled(seen) == [True, True]


def test_between_probes_a_step_reads_only_its_pool():
    head = WTAHashHead(WIDTH, CLASSES)
    optimizer = HashedAdamW(head)
    for _ in range(2):
        head.loss(*batch())
    with OpLog() as log:
        head.loss(*batch()).backward()
        optimizer.step()
    assert sum("mm" in name for name in log.names) == 2 and head.selector.index is None
    assert not any("cumsum" in name or "wta_" in name for name in log.names)


@pytest.mark.parametrize("chosen", [{"num_active": 128}, {"num_sampled": 0}, {"scoring": "votes"}])
def test_chosen_settings_and_a_users_own_loss_get_no_pool(chosen):
    head = WTAHashHead(WIDTH, CLASSES)
    seen, stored = watched(head), head.settings
    head.configure(**chosen)
    head.loss(*batch())
    head.configure(**stored)
    assert head.active_logits(*batch()).classes.shape == (BATCH, 256)
    head.loss(*batch())
    assert are_pooled(seen) == [False, False, True]


def test_a_pool_is_worth_more_where_the_optimizer_pays_for_each_active_row():
    settings = WTAHashHead(768, 50_257, device="meta").selector.settings
    dense, hashed = (Step(settings, 512, 50_257, 768, each, True) for each in (False, True))
    assert dense.pool_as_costly_as(256) < 5000 < 7000 < hashed.pool_as_costly_as(256)


def test_more_labels_than_a_pool_can_afford_go_to_the_scan():
    head = WTAHashHead(WIDTH, CLASSES)
    seen = watched(head)
    head.multilabel_loss(batch(200)[0], torch.randint(CLASSES, (200, 100)))
    assert are_pooled(seen) == [False]


@pytest.mark.parametrize("odd", ["a sample", "a row", "no labels"])
def test_nan_shows_in_the_loss_and_spoils_no_later_step(odd):
    head, (x, y) = WTAHashHead(WIDTH, CLASSES, rehash_every=1), batch()
    weight, seen = head.weight.detach().clone(), watched(head)
    if odd == "no labels":
        y[:] = -100
    else:
        (x if odd == "a sample" else head.weight.data)[9, 0] = torch.nan
    assert head.loss(x, y).isnan()
    head.weight.data.copy_(weight)
    assert all(head.loss(*batch()).isfinite() for _ in range(40)) and are_pooled(seen)[-1]


@pytest.fixture
def _as_on_a_gpu(monkeypatch):
    monkeypatch.setattr("lit_shift.wta.selection.selector._may_probe", lambda _: True)
    monkeypatch.setattr("lit_shift.wta.selection.planner.is_on_gpu", lambda _: True)


@pytest.mark.usefixtures("_as_on_a_gpu")
def test_a_gpu_scans_until_a_probe_has_arrived_and_then_follows_it_two_steps_late():
    head = WTAHashHead(WIDTH, CLASSES, rehash_every=1)
    seen, rows = watched(head), F.normalize(head.weight.detach())
    for step in range(10):
        x, y = batch()
        head.loss(30 * rows[y.roll(1) + 1] if step >= 5 else x, y)
    assert are_pooled(seen) == [False] * 2 + [True] * 5 + [False] * 3


@pytest.mark.usefixtures("_as_on_a_gpu")
@pytest.mark.parametrize("name", ["options", "mixup", "several labels", "cosine"])
def test_a_gpus_pool_and_probes_make_the_host_wait_for_nothing(name, monkeypatch):
    """torch's meta device plays the GPU. It has no values, so no size can depend on one."""
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: contextlib.nullcontext())
    monkeypatch.setattr(torch, "is_autocast_enabled", lambda _: False)
    kind = partial(CosineHashHead, scale=4) if name == "cosine" else WTAHashHead
    head = kind(WIDTH, CLASSES, rehash_every=2)
    head.loss(*batch())
    head, x, y, weight = (each.to("meta") for each in (head, *batch(), WEIGHT))
    losses = {
        "options": lambda: head.loss(x, y, weight=weight, label_smoothing=0.1),
        "mixup": lambda: head.loss(x, y, mix_target=y.roll(1), lam=0.3),
        "several labels": lambda: head.multilabel_loss(x, torch.stack([y, y], 1)),
        "cosine": lambda: head.loss(x, y),
    }
    seen, traffic = watched(head), Traffic()
    with traffic, Literals(traffic.counts):
        for step in range(7):
            if step == 3:
                traffic.counts.clear()
            losses[name]().backward()
    assert all(are_pooled(seen)[3:]) and traffic.counts["waits"] == traffic.counts["bytes"] == 0


@pytest.mark.parametrize("way", ["the selector's state", "with a probe on its way", "rehash"])
def test_a_resumed_run_equals_an_unbroken_one(way, request):
    if "probe" in way:
        request.getfixturevalue("_as_on_a_gpu")
    head, data = WTAHashHead(WIDTH, CLASSES, rehash_every=2), [batch() for _ in range(8)]
    for each in data[:2]:
        head.loss(*each)
    resumed = copy.deepcopy(head)
    if way == "rehash":
        head.rehash()
    else:
        torch.save(index_state(head), file := io.BytesIO())
        load_index_state(resumed, torch.load(io.BytesIO(file.getvalue())))
    assert all(head.loss(*each) == resumed.loss(*each) for each in data[2:])


def test_the_diagnosis_of_a_pool():
    head, (x, y) = WTAHashHead(WIDTH, CLASSES), batch()
    seen, loss = watched(head), head.loss(x, y)
    with torch.no_grad():
        values = diagnose(head.selector, head.layer, x, seen[0])
        assert values["loss_gap"] == pytest.approx((head.eval().loss(x, y) - loss).item(), abs=1e-4)
    assert (values["pooled"], values["active_classes"]) == (1, len(seen[0].classes.unique()))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.usefixtures("_as_on_a_gpu")
def test_the_default_dtype_changes_no_step(dtype):
    """Lightning's true 16-bit precisions set it around each step."""
    head, (x, y) = WTAHashHead(WIDTH, CLASSES, dtype=dtype), batch()
    runs = []
    for own, context in ((copy.deepcopy(head), Precision()), (head, HalfPrecision(TRUE[dtype]))):
        runs.append(seen := watched(own))
        with context.forward_context():
            for _ in range(4):
                own.loss(x.to(dtype), y)
        assert are_pooled(seen) == [False, False, True, True]
    torch.testing.assert_close(*runs, rtol=0, atol=0)


@pytest.mark.parametrize("classes", [CLASSES - 4000, 2 * CLASSES])
def test_the_pool_follows_a_weight_of_another_size(classes):
    """As when a tied embedding is resized."""
    head, (x, y) = WTAHashHead(WIDTH, CLASSES, bias=False), batch()
    head.loss(x, y)
    head.weight, y = nn.Linear(WIDTH, classes).weight, y % classes
    seen, exact = watched(head), F.cross_entropy(F.linear(x, head.weight), y)
    assert abs(head.loss(x, y) - exact) < 0.07 and are_pooled(seen) == [True]


@pytest.mark.usefixtures("_as_on_a_gpu")
@pytest.mark.parametrize("scanned", [False, True])
def test_the_index_follows_a_head_that_moves_while_it_pools(scanned, monkeypatch):
    """The optimizers flag rows in it, and the capture of a CUDA graph could not make one."""
    head, (x, y) = WTAHashHead(WIDTH, CLASSES), batch()
    for _ in range(5):
        head.loss(x, y)
    head.selector.planner.findings.clear()
    head.selector.index = head.selector.index if scanned else None
    monkeypatch.setattr(torch, "is_autocast_enabled", lambda _: False)
    seen = watched(head.to("meta"))
    head.loss(x.to("meta"), y.to("meta"))
    assert are_pooled(seen) == [True] and head.selector.index.dirty.is_meta
