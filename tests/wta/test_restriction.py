import itertools

import pytest
import torch

from lit_shift import WTAHashHead
from lit_shift.wta import layer as layers
from tests.support import DEVICE, HALF

CLASSES, ROWS = 300, 6


def some(size, rows, as_mask):
    """A set of classes as `topk` takes it, and its mask. Lists have padding and a repeat."""
    lists = torch.rand(*rows, CLASSES).argsort()[..., :size]
    mask = torch.zeros(*rows, CLASSES, dtype=torch.bool).scatter(-1, lists, True)
    padded = torch.cat([lists[..., :1], torch.full((*rows, 1), -1), lists], -1)
    return mask if as_mask else padded, mask


def forms(sizes, absent):
    yield None, torch.full((CLASSES,), absent)
    for size, rows, as_mask in itertools.product(sizes, [(), (2, 3), (2, 1)], [False, True]):
        yield some(size, rows, as_mask)


@pytest.mark.parametrize("mode", ["exact", "lookup", "votes"])
def test_with_every_class_active_it_is_the_masked_dense_topk(mode, monkeypatch):
    monkeypatch.setattr(layers, "CHUNK_LOGITS", 1)
    monkeypatch.setattr(layers, "MIN_CHUNK_CLASSES", 128)
    monkeypatch.setattr(layers, "CLASSES_PER_BEST", 1)
    monkeypatch.setattr(layers, "TOPK_ROWS", 4)
    scoring = "votes" if mode == "votes" else "lookup"
    head = WTAHashHead(17, CLASSES, num_active=CLASSES, scoring=scoring, num_hashes=8)
    x = torch.randn(2, 3, 17)
    dense = head(x)
    pairs = itertools.product(forms([0, 3, 30, 290], True), forms([20, 298], False))
    for (allow, allowed), (exclude, excluded) in itertools.islice(pairs, 0, None, 2):
        values, classes = head.topk(x, 5, exact=mode == "exact", allow=allow, exclude=exclude)
        expected = dense.masked_fill(~allowed | excluded, -torch.inf).topk(5)
        torch.testing.assert_close(values, expected.values)
        assert torch.equal(classes, expected.indices.masked_fill(expected.values.isneginf(), -1))


@pytest.mark.parametrize("size", [10, 280])
@pytest.mark.parametrize("rows", [(), (ROWS,)])
def test_autocast_gradients_and_no_samples(size, rows):
    head, allow = WTAHashHead(16, CLASSES, num_active=8), some(size, rows, True)[0]
    with torch.autocast(DEVICE, HALF):
        values, classes = head.topk(torch.randn(ROWS, 16), 2, allow=allow)
    assert values.dtype == HALF
    values.sum().backward()
    assert torch.equal(head.bias.grad.nonzero()[:, 0], classes.unique())
    assert head.topk(torch.randn(0, 16), 2, allow=allow[:0] if rows else allow)[1].shape == (0, 2)


@pytest.mark.cpu_kernels
@pytest.mark.parametrize("name", ["allow", "exclude"])
def test_wrong_sets_are_refused(name):
    head, x = WTAHashHead(8, 30, num_active=4), torch.randn(2, 8)
    cases = {
        "indices or a bool mask, got list": [1, 2],
        "indices or a bool mask, got torch.float32": torch.ones(30),
        r"shape \[30\] or \[2, 30\], got \[29\]": torch.ones(29, dtype=torch.bool),
        r"shape \[n\] or \[2, n\], got \[3, 1\]": torch.arange(3)[:, None],
        r"shape \[n\] or \[2, n\], got \[\]": torch.tensor(1),
        "from 0 to 29.*got 30": torch.tensor([30]),
        "from 0 to 29.*got -2": torch.tensor([-2]),
    }
    for message, given in cases.items():
        with pytest.raises((ValueError, TypeError), match=f"{name} must.*{message}"):
            head.topk(x, 1, **{name: given})
    with pytest.raises(TypeError, match=rf"uint8, which could be a mask or class.*{name}\.bool"):
        head.topk(x, 1, **{name: torch.ones(30, dtype=torch.uint8)})
