import pytest
import torch

from lit_shift import WTAHashHead
from tests.support import clustered


def noisy(rows):
    layer, x, _ = clustered(2000, 128, rows)
    return layer, x + torch.randn_like(x) * 2


@pytest.mark.parametrize("scoring", ["lookup", "votes"])
def test_the_recall_holds_on_new_rows_and_a_lower_one_is_cheaper(scoring):
    layer, x = noisy(2000)
    head, costs = WTAHashHead.from_linear(layer, scoring=scoring, seed=3), []
    for recall in (0.5, 0.9):
        result = head.calibrate(x[:1000], recall)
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
        head.calibrate(x)
    before = head.settings
    for features, recall in ((x, 1.5), (x[:1], 0.9), (x * torch.nan, 0.9)):
        with pytest.raises(ValueError, match=r"recall must be|two or more rows, all finite"):
            head.calibrate(features, recall)
    assert head.settings == before
