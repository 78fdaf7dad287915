"""The ReLU after a block's shortcut, and how a state dict says whether there is one."""

import re

import pytest
import timm
import torch
from torch import nn

from lit_shift import optimize_for_inference
from tests.samples import TINY
from tests.support import OpLog, assert_near, scramble_norms

either_kind = pytest.mark.parametrize("relu", [False, True])


def create(name="addressnet_20", **options):
    return scramble_norms(timm.create_model(name, **TINY, **options)).eval()


@pytest.mark.parametrize("relu", [None, False, True])
def test_features_are_signed_unless_it_is_asked_for(relu):
    model = create(output_relu=relu).train()
    with OpLog() as log:
        features = model.forward_features(torch.randn(2, 3, 8, 8))
    assert log.ours == ["stem", "blocks"]
    assert (features.min() < 0) == (not relu)


@either_kind
@pytest.mark.parametrize("name", ["addressnet_20", "addressnet_32_shuffle"])
def test_a_model_follows_its_weights_there_and_back(name, relu):
    model, x = create(name), torch.randn(2, 3, 8, 8)
    for source in (create(name, output_relu=not relu), create(name, output_relu=relu)):
        model.load_state_dict(source.state_dict())
        assert torch.equal(model(x), source(x))
        assert model.state_dict().keys() == source.state_dict().keys()
        assert not any(module.training for module in model.modules())


@either_kind
def test_a_backbone_follows_its_pretrained_weights(relu, tmp_path):
    source, x = create(output_relu=relu), torch.randn(2, 3, 8, 8)
    torch.save(source.state_dict(), tmp_path / "weights.pt")
    options = {"pretrained": True, "pretrained_cfg_overlay": {"file": str(tmp_path / "weights.pt")}}
    backbone = timm.create_model("addressnet_20", features_only=True, **TINY, **options).eval()
    assert_near(backbone(x)[-1], source.forward_features(x))


@either_kind
@pytest.mark.parametrize("strict", [True, False])
def test_a_model_of_a_stated_kind_refuses_the_other(relu, strict):
    with pytest.raises(RuntimeError, match=f"built with output_relu={relu}.*={not relu}"):
        create(output_relu=relu).load_state_dict(create(output_relu=not relu).state_dict(), strict)


def test_a_part_of_a_state_dict_and_an_edited_one_change_no_kind():
    model, other = create(), create(output_relu=True).state_dict()
    keys = model.state_dict().keys()
    model.load_state_dict({k: v for k, v in other.items() if "stages" not in k}, strict=False)
    halved = {k: v / 2 if v.is_floating_point() else v for k, v in model.state_dict().items()}
    model.load_state_dict(halved)
    assert model.state_dict().keys() == keys
    for kept in ("running|bias|weight|absent", "weight|bias", "bn"):
        part = {k: v.clone() for k, v in model.state_dict().items() if re.search(kept, k)}
        model.load_state_dict(part, strict=False)
        assert model.state_dict().keys() == keys
    model.load_state_dict({k: v for k, v in halved.items() if v.is_floating_point()}, strict=False)
    assert model.state_dict().keys() == keys
    model.load_state_dict(model.state_dict() | create().state_dict())
    assert model.state_dict().keys() == keys


def test_an_activation_of_the_users_own_stays():
    model = create()
    model.stages[0][0].act2 = nn.GELU()
    model.load_state_dict(create(output_relu=True).state_dict())
    assert isinstance(model.stages[0][0].act2, nn.GELU)
    with pytest.raises(RuntimeError, match=r"Unexpected.*stages\.0\.0\.act2"):
        model.load_state_dict(create().state_dict())


def test_inference_takes_a_mixture_unless_a_relu_cuts_a_joined_shortcut():
    model, x = create(), torch.randn(2, 3, 8, 8)
    model.stages[0][1].act2 = nn.ReLU()
    assert_near(optimize_for_inference(model)(x), model(x), 1e-4)
    model = create()
    model.stages[1][0].act2 = nn.ReLU()
    with pytest.raises(ValueError, match=r"stages\.1\.0: it widens and ends in a ReLU"):
        optimize_for_inference(model)


def test_text_is_no_setting():
    with pytest.raises(ValueError, match="output_relu must be True, False or None, got 'false'"):
        create(output_relu="false")
