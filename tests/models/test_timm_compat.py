"""What differs between timm's releases. `make test` runs the tests marked `timm` on both ends."""

import json

import pytest
import timm
import torch

from lit_shift.inference.export import read_timm, write_timm
from lit_shift.models.timm_compat import create_model, input_config
from lit_shift.preprocessing.record import Preprocessing
from lit_shift.storage import architecture
from lit_shift.storage.checkpoint import FORMAT, KEY

pytestmark = pytest.mark.timm
VIT = "vit_tiny_patch16_224"


@pytest.mark.parametrize(
    ("name", "options", "shape", "fixed", "crop"),
    [
        ("test_resnet", {}, (3, 160, 160), False, 160),
        ("test_resnet", {"in_chans": 1}, (1, 160, 160), False, 160),
        ("addressnet_20", {"in_chans": 2}, (2, 32, 32), False, 32),
        (VIT, {"depth": 1}, (3, 224, 224), True, 224),
        (VIT, {"depth": 1, "img_size": 32, "in_chans": 1}, (1, 32, 32), True, 32),
        (VIT, {"depth": 1, "dynamic_img_size": True}, (3, 224, 224), False, 224),
    ],
)
def test_a_models_input_follows_its_arguments(name, options, shape, fixed, crop):
    model = create_model(name, **options)
    config, record = input_config(model), Preprocessing.of_timm_model(model)
    assert (config["input_size"], config["fixed_input_size"]) == (shape, fixed)
    assert (record.crop_size, len(record.mean), len(record.std)) == (crop, shape[0], shape[0])


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("addressnet_20", {"in_chans": 4, "global_pool": "catavgmax"}),
        ("mobilenet_cifar_32", {"in_chans": 1}),
        (VIT, {"depth": 1, "in_chans": 3, "img_size": 32}),
    ],
)
def test_an_exported_folder_gives_the_model_and_its_architecture_back(name, options, tmp_path):
    model, stored, _ = architecture.create(name, {"num_classes": 2, **options})
    x = torch.randn(2, channels := options["in_chans"], 32, 32)
    record = Preprocessing(
        ["a", "b"], [0.5] * channels, [0.5] * channels, 32, 32, "bilinear", "center"
    )
    checkpoint = {KEY: {"format": FORMAT, "architecture": stored}}
    write_timm(model.eval(), checkpoint, record, tmp_path)
    source = f"local-dir:{tmp_path}"
    resumed, stored, _ = architecture.create(source, {"pretrained": True})
    rebuilt = architecture.build(json.loads(json.dumps(stored)))
    rebuilt.load_state_dict(resumed.state_dict())
    for loaded in (timm.create_model(source, True), read_timm(tmp_path)[0], resumed, rebuilt):
        assert torch.equal(loaded.eval()(x), model(x))
    assert input_config(rebuilt)["input_size"] == x.shape[1:]
    assert rebuilt.pretrained_cfg["label_names"] == ["a", "b"]
