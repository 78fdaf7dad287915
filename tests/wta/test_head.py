import copy
import io
import json
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from lit_shift import WTAHashHead, targets
from lit_shift.wta import layer as layers
from lit_shift.wta import seeded
from tests.support import DEVICE, HALF, KERNELS, OpLog, assert_near, clustered, using_backend

pytestmark = pytest.mark.filterwarnings("ignore:.*compute all its logits")
SCORINGS = ["lookup", "votes"]


def hashed(call):
    with OpLog() as log:
        call()
    return any("sparse_linear" in name for name in log.names)


def test_which_call_is_hashed():
    head = WTAHashHead(32, 100, num_active=8, scoring="votes")
    x, y = torch.randn(4, 32), torch.arange(4)

    calls = [
        lambda: head(x).argmax(1),
        lambda: F.cross_entropy(head(x), y),
        lambda: head.loss(x, y),
    ]
    calls += [lambda: head.topk(x, 2), lambda: head.topk(x, 2, exact=True)]
    assert [hashed(call) for call in calls] == [False, True, True, True, False]
    head.eval()
    assert [hashed(call) for call in calls] == [False, False, False, True, False]
    head.configure(exact_eval=False)
    assert [hashed(call) for call in calls] == [True, False, False, True, False]
    with targets(head, y):
        assert not hashed(calls[0])


def test_defaults_follow_the_size():
    def defaults(*shape, **settings):
        found = WTAHashHead(*shape, device="meta", **settings).settings
        return [found[key] for key in ("num_hashes", "sections", "window", "num_active")]

    assert defaults(4096, 10184) == [256, 1, 16, 64]
    assert defaults(4096, 10184, scoring="votes") == [256, 3, 8, 64]
    assert defaults(512, 100_000) == [128, 1, 16, 256]
    assert defaults(2048, 1000)[3] is None
    head, x = WTAHashHead(3, 10), torch.randn(2, 3)
    assert not hashed(lambda: (head.loss(x, torch.arange(2)), head.topk(x, 1)))


def test_the_generator_never_changes():
    """The first value is SplitMix64's published one for seed 0."""
    assert seeded.splitmix64(0, 1).tolist() == [0xE220A8397B1DCDAF]
    assert seeded.coordinates(7, 10, 3, 4).tolist() == [[9, 5, 4, 2], [3, 1, 0, 8], [2, 3, 7, 8]]
    assert seeded.class_order(7, 1000) == (837, 960)


@pytest.mark.parametrize("scoring", SCORINGS)
@pytest.mark.parametrize("leading", [(), (0,), (5,), (2, 3), (2, 0, 3)])
def test_any_leading_dimensions(scoring, leading):
    head = WTAHashHead(20, 70, num_active=6, scoring=scoring)
    x, y = torch.randn(*leading, 20), torch.randint(70, leading)
    dense = head.to_linear()(x)
    assert_near(logits := head(x), dense)
    loss = F.cross_entropy(logits.movedim(-1, min(len(leading), 1)), y, reduction="none")
    assert loss.shape == leading and loss.isfinite().all() and head.samples_seen == y.numel()
    (loss.sum() + logits.sum()).backward()
    values, classes = head.topk(x, 9)
    assert_near(values, dense.gather(-1, classes))
    assert (values.diff() <= 0).all() and (classes.sort().values.diff() > 0).all()
    assert head.loss(x, y, reduction="none").shape == leading


@pytest.mark.parametrize("mode", ["lookup", "votes", "eval", "reference"])
@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(("smoothing", "lam"), [(0, None), (0.2, None), (0.1, 0.3)])
def test_with_every_class_active_loss_is_cross_entropy(
    mode, reduction, weighted, smoothing, lam, monkeypatch
):
    monkeypatch.setattr(layers, "CHUNK_LOGITS", 1)
    monkeypatch.setattr(layers, "MIN_CHUNK_CLASSES", 16)
    head = WTAHashHead(17, 50, num_active=50, scoring="votes" if mode == "votes" else "lookup")
    head.train(mode != "eval")
    x, (a, b) = torch.randn(9, 17, requires_grad=True), torch.randint(50, (2, 9))
    a[2] = b[4] = 7
    options = {"reduction": reduction, "label_smoothing": smoothing, "ignore_index": 7}
    options["weight"] = torch.rand(50) if weighted else None
    expected = F.cross_entropy(head.to_linear()(x), a, **options)
    if lam:
        expected = lam * expected + (1 - lam) * F.cross_entropy(head.to_linear()(x), b, **options)
        options |= {"mix_target": b, "lam": lam}
    with using_backend("reference" if mode == "reference" else "native"):
        actual = head.loss(x, a, **options)
    grad, leaves = torch.rand_like(expected), (x, head.weight, head.bias)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(y, leaves, grad) for y in (actual, expected)))


def test_all_labels_ignored_is_as_in_torch():
    head, x = WTAHashHead(8, 30, num_active=4), torch.randn(3, 8)
    loss = head.loss(x, torch.full((3,), -100))
    loss.backward()
    assert loss.isnan() and not head.weight.grad.any()


@pytest.mark.parametrize("training", [True, False])
def test_a_class_masked_by_its_bias_stays_out(training):
    layer, x, y = clustered()
    head = WTAHashHead.from_linear(layer, num_active=16).train(training)
    head.bias.data[y[0]] = -torch.inf
    keep = y != y[0]
    loss = head.loss(x[keep], y[keep])
    loss.backward()
    assert loss.isfinite() and head.weight.grad.isfinite().all()
    assert not (head.topk(x, 5)[1] == y[0]).any()


@pytest.mark.parametrize("training", [True, False])
def test_loss_and_topk_never_build_the_full_logits(training):
    active = 64 if KERNELS == "cpu" else None  # the scratch of a GPU's scan is larger than this
    head, x = WTAHashHead(32, 20_000, num_active=active).train(training), torch.randn(512, 32)
    with torch.profiler.profile(profile_memory=True) as recording:
        head.loss(x, torch.arange(512)).backward()
        found = head.topk(x, 3, exact=not training)
    events = recording.profiler.kineto_results.events()
    assert 0 < max(e.nbytes() for e in events if e.name() == "[memory]") < 512 * 20_000
    if not training:
        torch.testing.assert_close(found, tuple(head(x).topk(3)))


def test_votes_find_the_top_class():
    layer, x, _ = clustered()
    found = WTAHashHead.from_linear(layer, num_active=8, scoring="votes").topk(x, 1)[1]
    assert (found[:, 0] == layer(x).argmax(1)).float().mean() >= 0.9


def test_a_class_with_nan_shows():
    head = WTAHashHead(16, 2000, bias=False, num_active=4)
    head.weight.data[1234, 3] = torch.nan
    assert head.topk(torch.randn(5, 16), 1)[0].isnan().all()


@pytest.mark.parametrize(("scale", "outsized"), [(1.5, False), (10, True)])
def test_unsampled_training_favours_only_outsized_rows(scale, outsized):
    head, x = WTAHashHead(64, 400, bias=False, num_active=20, num_sampled=0), torch.randn(200, 64)
    head.weight.data[:100] *= scale
    share = (head.active_logits(x, torch.full((200,), 399)).classes < 100).float().mean()
    assert share > 0.6 if outsized else share < 0.3


@pytest.mark.parametrize(
    ("settings", "steps"), [({"scoring": "votes"}, 8), ({"num_sampled": 0}, 8), ({}, 16)]
)
def test_zero_rows_all_get_their_turn(settings, steps):
    head = WTAHashHead(16, 96, bias=False, num_active=8, **settings)
    nn.init.zeros_(head.weight)
    for _ in range(steps):
        head.loss(torch.randn(2, 16), torch.zeros(2, dtype=torch.int64)).backward()
    assert head.weight.grad.any(1).sum() > 80


@pytest.mark.parametrize("scoring", SCORINGS)
def test_checkpoints_move_both_ways_and_selections_repeat(scoring):
    layer, x, y = clustered()
    head = WTAHashHead(64, 300, num_active=8, scoring=scoring, seed=5)
    head.load_state_dict(layer.state_dict())
    optimizer = torch.optim.SGD(head.parameters(), 1.0, fused=True)
    for _ in range(3):
        head.loss(x, y).backward()
        optimizer.step()
    torch.save(head.state_dict(), file := io.BytesIO())
    state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    assert list(state) == ["weight", "bias"]
    layer.load_state_dict(state)
    again = WTAHashHead(64, 300, **json.loads(json.dumps(head.settings)))
    again.load_state_dict(state)
    for other in (again, copy.deepcopy(head), pickle.loads(pickle.dumps(head))):
        assert torch.equal(other.topk(x, 8)[1], head.topk(x, 8)[1])
    assert torch.equal(head.topk(x[5:6], 8)[1], head.topk(x, 8)[1][5:6])


CHANGES = {
    "load_state_dict": lambda head, new: head.load_state_dict(new.state_dict()),
    "through data": lambda head, new: head.weight.data.copy_(new.weight),
    "in place": lambda head, new: head.weight.detach().copy_(new.weight),
    "new parameter": lambda head, new: setattr(head, "weight", new.weight),
    "cast": lambda head, new: head.double().weight.data.copy_(new.weight) is head.float(),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("training", [True, False])
def test_inference_never_uses_stale_tables(change, training):
    new, x, y = clustered()
    head = WTAHashHead(64, 300, num_active=16, scoring="votes").train(training)
    with torch.inference_mode():
        head.topk(x, 1)
    CHANGES[change](head, new)
    assert (head.topk(x, 1)[1][:, 0] == y).float().mean() > 0.95
    head.train().loss(x, y).backward()


def test_staleness_is_bounded_in_training():
    new, x, y = clustered()
    head, ages = WTAHashHead(64, 300, num_active=8, rehash_every=3), []
    for step in range(5):
        head.loss(x, y)
        ages.append(head.selector.index.staleness(head.weight.detach()).item() > 0)
        if step == 0:
            head.weight.data.copy_(new.weight)
    assert ages == [False, True, True, False, False]


@pytest.mark.parametrize("kind", ["autocast", torch.bfloat16, torch.float16, torch.float64])
def test_other_precisions(kind):
    layer, x, y = clustered(rows=7)
    if kind != "autocast":
        layer, x = layer.to(kind), x.to(kind)
    head = WTAHashHead.from_linear(layer, num_active=300)
    with torch.autocast(DEVICE, HALF, enabled=kind == "autocast"):
        x = x.to(HALF) if kind == "autocast" else x
        pairs = [(head(x), layer(x)), (head.loss(x, y), F.cross_entropy(layer(x), y))]
        pairs.append((F.cross_entropy(head(x), y), F.cross_entropy(layer(x), y)))
        values, classes = head.topk(x, 2)  # in 16 bits, equal logits may come in either order
        assert_near(values, layer(x).topk(2).values, 2e-2)
        pairs.append((values, layer(x).gather(1, classes)))
    for ours, theirs in pairs:
        assert ours.dtype == theirs.dtype
        assert_near(ours, theirs, 2e-2, floor=0.1)
        grads = (torch.autograd.grad(z.sum(), head.weight)[0] for z in (ours, theirs))
        assert_near(*grads, 3e-2, floor=0)


@pytest.mark.parametrize("scoring", SCORINGS)
def test_nan_in_gives_nan_out_for_that_sample(scoring):
    head, x = WTAHashHead(16, 200, num_active=4, scoring=scoring), torch.randn(3, 16)
    x[1, 5], y = torch.nan, torch.arange(3)
    outputs = [
        F.cross_entropy(head(x), y, reduction="none"),
        head(x),
        head.topk(x, 2)[0],
        head.loss(x, y, reduction="none"),
    ]
    for out in outputs:
        assert out[1].isnan().all() and out[::2].isfinite().all()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"num_active": 101}, "num_active must be from 1 to 100"),
        ({"num_active": 0.5}, "num_active must be an integer"),
        ({"num_hashes": 0}, "num_hashes must be at least 1"),
        ({"num_hashes": 10**9}, r"num_hashes \* sections must be from 1 to 65536"),
        ({"window": 17}, "window must be from 2 to 16 for lookup"),
        ({"window": 33, "scoring": "votes"}, "from 2 to 32 for votes scoring of 32 features"),
        ({"sections": 6, "scoring": "votes"}, "buckets, must be from 1 to 32768"),
        ({"scoring": "vote"}, "'lookup' or 'votes'"),
        ({"rehash_every": 0}, "rehash_every"),
        ({"seed": -1}, "seed"),
        ({"num_active": 8, "num_sampled": 9}, "num_sampled must be from 0 to 8, since num_active"),
        ({"num_active": 8, "num_sampled": 1, "scoring": "votes"}, "from 0 to 0 under votes"),
    ],
)
def test_impossible_settings_are_refused(settings, message):
    with pytest.raises(ValueError, match=message):
        WTAHashHead(32, 100, **settings)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.cpu_kernels
def test_wrong_input_is_refused(training):
    head, x = WTAHashHead(8, 30, num_active=4).train(training), torch.randn(2, 8)
    y = torch.arange(2)
    cases = {
        r"shape \[..., 8\], got \[2, 7\]": lambda: head(x[:, :7]),
        r"shape \[..., 8\], got \[16\]": lambda: head.topk(x.flatten(), 1),
        "from 0 to 29.*got 30": lambda: head.loss(x, y + 29),
        "from 0 to 29.*got -1": lambda: head.loss(x, y - 1),
        "integer class indices": lambda: head.loss(x, y.float()),
        r"leading dimensions \[2\], got \[1\]": lambda: head.loss(x, y[:1]),
        r"weight must have shape \[30\]": lambda: head.loss(x, y, weight=torch.ones(3)),
        r"leading dimensions \[2\], and at most one more": lambda: head.active_logits(x, y[:1]),
        "from 0 to 29.*got 31": lambda: head.active_logits(x, y + 31),
        "reduction": lambda: head.loss(x, y, reduction="avg"),
        "mix_target, which is missing": lambda: head.loss(x, y, lam=0.5),
        "k must be from 1 to 30": lambda: head.topk(x, 31),
        "features are torch.float64": lambda: head.topk(x.double(), 1),
        "no WTAHashHead": lambda: targets(nn.Linear(2, 2), y).__enter__(),
    }
    for message, call in cases.items():
        with pytest.raises((ValueError, TypeError), match=message):
            call()
    with pytest.raises((ValueError, IndexError), match="30"):
        F.cross_entropy(head(x), y + 29)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_graphs():
    model, x = nn.Sequential(WTAHashHead(8, 30, num_active=4)), torch.randn(2, 8)
    expected = model(x) + 0
    exported = torch.export.export(model, (x,)).module()
    whole = torch.compile(model, backend="aot_eager", fullgraph=True)
    for graph in (torch.jit.script(model), torch.fx.symbolic_trace(model), exported, whole):
        torch.testing.assert_close(graph(x), expected)
    assert_near(torch.compile(model, backend="aot_eager")(x), expected)


def active_under(head, target, x):
    head.samples_seen, seen = 0, []
    with head.selector.register_hook(lambda _, __, active: seen.append(active.classes)):
        F.cross_entropy(head(x), target)
    return torch.zeros_like(target, dtype=torch.bool).scatter_(1, *seen, True)


@pytest.mark.parametrize("scoring", SCORINGS)
def test_every_label_of_a_multi_hot_target_is_active(scoring):
    head, x = WTAHashHead(16, 500, num_active=40, scoring=scoring), torch.randn(4, 16)
    hot = torch.rand(4, 500).argsort(1) < torch.tensor([0, 3, 9, 20])[:, None]
    for target in (hot.float(), hot * 0.9 + 0.01, hot / 20, hot * (1 + torch.rand(4, 500))):
        active = active_under(head, target, x)
        assert active[hot].all() and (active.sum(1) == 40).all()


def test_a_teachers_distribution_forces_its_likeliest_classes():
    head, x = WTAHashHead(16, 500, num_active=40), torch.randn(4, 16)
    teacher, hot = torch.randn(4, 500), torch.rand(4, 500).argsort(1) < 21
    for target in (teacher.softmax(1), teacher.masked_fill(~hot, -torch.inf).softmax(1)):
        likeliest = torch.zeros_like(target).scatter_(1, target.topk(8).indices, 1 / 8)
        assert torch.equal(active_under(head, target, x), active_under(head, likeliest, x))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_gradients_of_16_bit_parameters_are_summed_in_float32(dtype):
    if dtype != torch.float16 and dtype != HALF:
        pytest.skip("bfloat16 needs compute capability 8.0")
    head, y = WTAHashHead(16, 500, num_active=8, dtype=dtype), torch.zeros(4096, dtype=torch.int64)
    head.loss(torch.ones(4096, 16, dtype=dtype), y).backward()
    assert head.bias.grad[0] < -0.97 and head.weight.grad[0].max() < -0.97


@pytest.mark.parametrize("scale", [0, 1e-9, 1e-5])
def test_under_votes_the_bias_ranks_rows_that_are_alike(scale):
    layer, x, _ = clustered(rows=5)
    head = WTAHashHead(64, 300, num_active=8, scoring="votes", exact_eval=False).eval()
    head.weight.data.mul_(scale)
    head.bias.data.normal_(-3, 2)
    dense = head.to_linear()(x)
    assert torch.equal(head.topk(x, 5)[1], dense.topk(5).indices)
    assert torch.equal(head(x).argmax(1), dense.argmax(1))
    head.weight.data.copy_(layer.weight)
    assert hashed(lambda: head.topk(x, 5))


def test_num_sampled_follows_num_active_and_never_blocks_a_copy_of_the_settings():
    def sampled(**settings):
        return WTAHashHead(32, 500, device="meta", **settings).settings["num_sampled"]

    assert [sampled(), sampled(num_active=64), sampled(num_active=64, scoring="votes")] == [
        None,
        32,
        0,
    ]
    head = WTAHashHead(32, 500, num_active=64)
    assert sampled(**head.settings | {"num_active": 8}) == 4
    assert sampled(**head.settings | {"scoring": "votes"}) == 0
    assert sampled(**WTAHashHead(32, 500).settings | {"num_active": 8}) == 4
    head.configure(**head.settings)
    for change, expected in [(100, 50), ({"num_sampled": 20}, 20), (30, 20), (10, 5)]:
        head.configure(**change if isinstance(change, dict) else {"num_active": change})
        assert head.settings["num_sampled"] == expected


def test_a_pickled_head_without_the_newer_settings_gets_their_defaults():
    head = WTAHashHead(32, 500, num_active=64)
    expected = head.settings
    for name in ("num_sampled", "exact_inference", "search_effort"):
        del vars(head._settings)[name], head._given[name]
    assert pickle.loads(pickle.dumps(head)).settings == expected
