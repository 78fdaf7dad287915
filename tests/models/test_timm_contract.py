"""What timm expects of a model beyond its shapes: scripted features, and resets."""

import pytest
import timm
import torch
from timm.models import group_parameters

from tests.samples import TINY
from tests.support import assert_near

pytestmark = pytest.mark.timm


@pytest.mark.parametrize("kind", ["list", "getter", "fx"])
def test_feature_extractors_script(kind):
    model = timm.create_model("addressnet_20", features_only=True, feature_cls=kind, **TINY).eval()
    x = torch.randn(2, 3, 9, 8)
    for scripted, eager in zip(torch.jit.script(model)(x), model(x), strict=True):
        assert_near(scripted, eager)


def test_init_weights_fills_a_model_from_the_meta_device():
    model = timm.create_model("addressnet_20", device="meta", **TINY).to_empty(device="cpu")
    for tensor in model.state_dict().values():
        tensor.fill_(7)
    model.init_weights()
    assert not any((tensor == 7).any() for tensor in model.state_dict().values())


def test_the_softmax_layer_is_a_head_alone():
    model = timm.create_model("softmax_layer", in_features=6, num_classes=3).double().eval()
    x = torch.randn(2, 6).double()
    assert list(model.state_dict()) == ["fc.weight", "fc.bias"]
    assert len(group_parameters(model, model.group_matcher())) == 1
    model.set_grad_checkpointing()
    assert torch.equal(model.forward_head(model.forward_features(x)), model(x))
    assert model.forward_head(x, pre_logits=True).shape == (2, model.head_hidden_size)
    model.reset_classifier(5)
    assert torch.jit.script(model)(x).shape == (2, model.num_classes) == (2, 5)
    assert not model.get_classifier().training
    model.reset_classifier(0)
    assert model(x) is x and timm.create_model("softmax_layer", num_classes=0)(x) is x
    with pytest.raises(ValueError, match="no pooling"):
        model.reset_classifier(5, "avg")
    with pytest.raises(ValueError, match="features_only"):
        timm.create_model("softmax_layer", features_only=True)
