import time

import pytest
import torch
from torch import nn

import lit_shift
from lit_shift import WTAHashHead
from lit_shift.wta.search import calibration
from tests.support import OpLog, clustered


def noisy(rows):
    layer, x, _ = clustered(2000, 128, rows)
    return layer, x + torch.randn_like(x) * 2


@pytest.mark.parametrize("scoring", ["lookup", "votes"])
def test_the_recall_holds_on_new_rows_and_a_lower_one_is_cheaper(scoring):
    layer, x = noisy(2000)
    head, costs = WTAHashHead.from_linear(layer, scoring=scoring, seed=3), []
    for recall in (0.5, 0.9):
        result = head.calibrate(x[:1000], recall, batch_size=None)
        found = (head.topk(x[1000:], 1)[1][:, 0] == layer(x[1000:]).argmax(1)).double().mean()
        assert recall <= result.recall < recall + 0.12 and abs(found - result.recall) < 0.07
        assert result.held_out_rows == 500
        assert head.settings == result.settings and head.settings["seed"] == 3
        costs.append(result.cost)
    assert costs[0] < costs[1] < 1


def test_too_few_rows_and_bad_input():
    layer, x, _ = clustered()
    head = WTAHashHead.from_linear(layer)
    with pytest.warns(UserWarning, match="200 rows cannot show a recall of 0.999; that takes 2000"):
        head.calibrate(x, batch_size=None)
    before = head.settings
    for features, recall in ((x, 1.5), (x[:1], 0.9), (x * torch.nan, 0.9)):
        with pytest.raises(ValueError, match=r"recall must be|two or more rows, all finite"):
            head.calibrate(features, recall)
    for name, value in (("k", 301), ("batch_size", 0)):
        with pytest.raises(ValueError, match=f"{name} must be"):
            head.calibrate(x, 0.9, **{name: value})
    assert head.settings == before


def test_the_recall_of_the_top_k_holds_on_new_rows():
    layer, x, _ = clustered(600, 128, 600)
    head = WTAHashHead.from_linear(layer)
    one, ten = (head.calibrate(x[:300], 0.8, k=k, batch_size=None) for k in (1, 10))
    assert one.settings["num_active"] < 10 <= ten.settings["num_active"]
    best = layer(x[300:]).topk(10).indices
    found = (head.topk(x[300:], 10)[1][:, None] == best[..., None]).any(2).double().mean()
    assert 0.8 <= ten.recall < 0.95 and abs(found - ten.recall) < 0.04


def test_inference_is_exact_where_that_is_faster_and_training_still_hashes(monkeypatch):
    def hashed(call):
        with OpLog() as log:
            call()
        return any("sparse_linear" in name for name in log.names)

    def slow_down(slow):
        def topk(x, k, exact):
            assert (len(x), k) == (500, 2)
            time.sleep(0.01 * (exact == slow))

        monkeypatch.setattr(head, "topk", topk)

    monkeypatch.setattr(calibration, "TIMING_ROUNDS", 3)
    layer, x, y = clustered()
    head = WTAHashHead.from_linear(layer, exact_eval=False)
    calls = [lambda: WTAHashHead.topk(head, x, 1), lambda: head.eval()(x).argmax(1)]
    calls.append(lambda: head.train().loss(x, y))
    slow_down(False)
    with pytest.warns(UserWarning, match="batch of 500.*inference is now exact"):
        report = head.calibrate(x, 0.5, k=2, batch_size=500)
    assert report.settings == head.settings and report.settings["exact_inference"]
    assert [hashed(call) for call in calls] == [False, False, True]
    assert WTAHashHead(64, 300, **report.settings).settings == report.settings
    slow_down(True)
    assert not head.calibrate(x, 0.5, k=2, batch_size=500).settings["exact_inference"]
    assert [hashed(call) for call in calls] == [True, True, True]


@pytest.fixture
def given_features(monkeypatch):
    """Has each head's calibration return what it was given."""
    monkeypatch.setattr(WTAHashHead, "calibrate", lambda _, *args, **options: (*args, options))


def test_a_models_heads_are_calibrated_and_the_model_is_left_as_it_was():
    layer, x, y = clustered()
    model = nn.Sequential(nn.BatchNorm1d(64), nn.Dropout().eval(), layer)
    lit_shift.swap_head(model)
    batches = iter(zip(x.split(50), y.split(50), strict=True))
    reports = lit_shift.calibrate(model, batches, 0.9, batch_size=None, max_rows=120)
    assert reports["2"].settings == model[2].settings and model[2].hashes
    assert reports["2"].held_out_rows == 60 and len(list(batches)) == 1
    assert [module.training for module in model.modules()] == [True, True, False, True]
    assert not model[0].num_batches_tracked and not model[2]._forward_pre_hooks


@pytest.mark.usefixtures("given_features")
def test_features_come_from_each_position_of_a_map():
    model, maps = lit_shift.swap_head(nn.Sequential(nn.Conv2d(4, 9, 1))), torch.randn(2, 4, 3, 5)
    for batch, forward in ((maps, None), ({"maps": maps}, lambda batch: model(batch["maps"]))):
        rows, *options = lit_shift.calibrate(model, [batch], 0.9, k=3, forward=forward)["0"]
        assert torch.equal(rows, maps.movedim(1, 3).flatten(0, 2))
        assert options == [0.9, {"k": 3, "batch_size": 1}]


@pytest.mark.usefixtures("given_features")
def test_features_come_from_tokens_without_their_padding():
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=43, n_layer=1, n_head=2, n_embd=16)
    model = lit_shift.swap_head(transformers.GPT2LMHeadModel(config))
    mask = torch.arange(6) < torch.tensor([[6], [2]])
    batch = {"input_ids": torch.randint(43, (2, 6)), "attention_mask": mask.long()}
    rows = lit_shift.calibrate(model, [transformers.BatchEncoding(batch)])["lm_head"][0]
    torch.testing.assert_close(rows, model.eval().transformer(**batch)[0][mask])


def test_a_model_or_batches_that_give_no_features_are_refused():
    head = WTAHashHead(4, 9)
    for model, batches, message in (
        (nn.Linear(4, 9), [], "no WTAHashHead"),
        (head, [], "no features reached a head"),
        (head, ["text"], "got str. For others, pass forward"),
    ):
        with pytest.raises((ValueError, TypeError), match=message):
            lit_shift.calibrate(model, batches)
    assert head.training and not head._forward_pre_hooks
