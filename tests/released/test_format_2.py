"""Weights of commit dc8c57b, whose blocks end in a ReLU, give their answers by every route."""

import tarfile
from pathlib import Path

import pytest
import timm
import torch
from safetensors.torch import load_model

from lit_shift import optimize_for_inference
from lit_shift.inference import Predictor
from lit_shift.training import Classifier
from tests.samples import TINY
from tests.support import assert_near


def create(**options):
    return timm.create_model("addressnet_20", num_classes=3, **TINY, **options)


def loaded(model, state=lambda model, stored: stored, **options):
    model.load_state_dict(state(model, torch.load("state.pt")), **options)
    return model


def from_safetensors():
    load_model(model := create(), "folder/model.safetensors")
    return model


def merged(model, stored):
    own = model.state_dict()
    return own | {key: value for key, value in stored.items() if key in own and value.dim()}


ROUTES = {
    "checkpoint": lambda: Classifier.load_from_checkpoint("images.ckpt").model,
    "initial_checkpoint": lambda: Classifier(initial_checkpoint="images.ckpt").model,
    "predictor": lambda: Predictor("images.ckpt")._model,
    "folder": lambda: timm.create_model("local-dir:folder", pretrained=True),
    "checkpoint_path": lambda: create(checkpoint_path="state.pt"),
    "safetensors": from_safetensors,
    "load_state_dict": lambda: loaded(create()),
    "not strict": lambda: loaded(create(), strict=False),
    "assigned": lambda: loaded(create(device="meta"), assign=True),
    "merged into the model's own": lambda: loaded(create(), merged),
    "asked for": lambda: loaded(create(output_relu=True)),
    "saved again": lambda: loaded(create(), lambda *_: loaded(create()).state_dict()),
}


@pytest.mark.timm
@pytest.mark.parametrize("route", ROUTES)
def test_the_released_answers(route, tmp_path, monkeypatch):
    with tarfile.open(Path(__file__).with_name("format_2.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    model, (x, logits) = ROUTES[route]().eval(), torch.load("answers.pt")
    assert_near(model(x), logits)
    if route != "predictor":  # which has optimized it
        assert_near(optimize_for_inference(model)(x), logits)
