import copy

import pytest
import torch
from torch import nn

import lit_shift
from lit_shift import WTAHashHead
from tests.support import clustered
from tests.wta.searching import indexed, recall, trained


@pytest.mark.cpu_kernels
@pytest.mark.parametrize(("scoring", "k", "low"), [("lookup", 30, 0.85), ("votes", 1, 0.7)])
def test_the_recall_holds_on_new_rows_and_a_lower_one_is_cheaper(scoring, k, low):
    (head, x), costs = trained(1200, scoring=scoring, seed=3), []
    for goal in (low, 0.98):
        result = head.calibrate(x[:800], goal, k)
        assert head.searcher.index and result.held_out_rows == 400
        found = recall(indexed(head, x[:400]).topk(x[800:], k)[1], head(x[800:]).topk(k).indices)
        assert goal <= result.recall < goal + 0.14 and abs(found - result.recall) < 0.07
        assert head.settings == result.settings == WTAHashHead(64, 16_384, **head.settings).settings
        costs.append(result.cost)
    assert costs[0] < costs[1] < 1


@pytest.mark.cpu_kernels
@pytest.mark.parametrize("scoring", ["lookup", "votes"])
def test_training_never_sees_it(scoring):
    head, x = trained(200, scoring=scoring)
    twin, labels = copy.deepcopy(head.train()), torch.arange(200)
    for each in (head, twin):
        each.active_logits(x, labels)
        each.weight.detach().neg_()  # so that a rehash would show
    assert head.calibrate(x, 0.8).settings["search_effort"] != 1
    assert head.settings | {"search_effort": 1} == twin.settings
    torch.testing.assert_close(head.active_logits(x, labels), twin.active_logits(x, labels))


@pytest.mark.cpu_kernels
def test_too_few_rows_never_lower_the_effort():
    head, x = trained(50)
    with pytest.warns(UserWarning, match="50 rows cannot show"):
        assert head.calibrate(x).settings["search_effort"] == 1


def test_too_few_rows_and_bad_input():
    layer, x, _ = clustered()
    head = WTAHashHead.from_linear(layer)
    with pytest.warns(UserWarning, match="200 rows cannot show a recall of 0.999; that takes 2000"):
        head.calibrate(x, batch_size=None)
    before = head.settings
    for features, goal in ((x, 1.5), (x[:1], 0.9), (x * torch.nan, 0.9)):
        with pytest.raises(ValueError, match=r"recall must be|two or more rows, all finite"):
            head.calibrate(features, goal)
    for name, value in (("k", 301), ("batch_size", 0)):
        with pytest.raises(ValueError, match=f"{name} must be"):
            head.calibrate(x, 0.9, **{name: value})
    assert head.settings == before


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
    assert reports["2"].settings == model[2].settings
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
