import json
import re
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import timm
import torch

from lit_shift.cli.main import main
from lit_shift.inference import Predictor, export
from lit_shift.inference.sliced import with_sliced_shifts
from lit_shift.storage import checkpoint as checkpoints
from tests.samples import CLASSES, photo, write_features
from tests.support import assert_near

LAST = "runs/version_0/checkpoints/last.ckpt"


def assert_exports(shape):
    """Returns the ONNX file's record, and the model that timm loads from the folder."""
    main(["export", LAST, "out/model.onnx"])
    main(["export", LAST, "out/folder"])
    assert sorted(path.name for path in Path("out").iterdir()) == ["folder", "model.onnx"]
    assert len({path.stat().st_mode for path in Path("out/folder").iterdir()}) == 1
    model, graph = checkpoints.model_of(checkpoints.read(LAST)), onnx.load("out/model.onnx")
    onnx.checker.check_model(graph)
    assert {node.domain for node in graph.graph.node} == {""} and not graph.functions
    loaded = timm.create_model("local-dir:out/folder", pretrained=True).eval()
    session = onnxruntime.InferenceSession("out/model.onnx")
    for batch in (1, 6):
        x = torch.randn(batch, *shape)
        expected = model(x).detach()
        np.testing.assert_allclose(session.run(None, {"input": x.numpy()})[0], expected, atol=1e-4)
        assert torch.equal(loaded(x), expected)
    assert type(loaded.get_classifier()) is torch.nn.Linear
    return json.loads(session.get_modelmeta().custom_metadata_map["lit_shift"]), loaded


def test_a_network_with_a_hashed_head(fit):
    main([*fit, '--model.head={"num_active": 2}'])
    record, loaded = assert_exports((3, 32, 32))
    assert (record["format"], record["colour"]) == (3, "srgb")
    assert record["classes"] == loaded.pretrained_cfg["label_names"] == CLASSES
    config = timm.data.resolve_model_data_config(loaded)
    assert (list(config["mean"]), config["crop_pct"]) == (record["mean"], 1)


def test_a_softmax_layer(tmp_path):
    data = ["--data.root", str(write_features(tmp_path / "f")), "--data.loader=torch"]
    main(["fit", "--config=imagenet10k/dense", *data, "--trainer.accelerator=cpu"])
    assert len(assert_exports((32,))[0]["mean"]) == 32


@pytest.mark.parametrize(
    "name", ["addressnet_32_shuffle", "addressresnet_32_nine", "address_mobilenet_025"]
)
def test_the_exported_form_of_the_shifts_is_the_same_network(name):
    model = timm.create_model(name).eval()
    for x in (torch.randn(2, 3, 13, 18), torch.randn(1, 3, 1, 1)):
        assert_near(with_sliced_shifts(model)(x), model(x))


def test_nothing_is_overwritten_and_a_failure_leaves_nothing(fit, monkeypatch):
    main(fit)
    with pytest.raises(SystemExit, match="exists already"):
        main(["export", LAST, LAST])
    with pytest.raises(SystemExit, match="cannot write"):
        main(["export", LAST, f"{LAST}/below"])
    wrong = timm.create_model("test_resnet", num_classes=3).eval()
    monkeypatch.setattr(export, "with_sliced_shifts", lambda model: wrong)
    with pytest.raises(SystemExit, match="logits are off by"):
        main(["export", LAST, "out/model.onnx"])
    Path("empty").mkdir()
    Path("broken").mkdir()
    Path("broken/0.jpg").write_text("no image")
    int8 = ["--format=cpp", "--dtype=int8"]
    for options, cause in [
        (int8, "needs --calibration"),
        (["--dtype=int8", "--calibration=."], "needs --format cpp"),
        (["--format=cpp", "--calibration=."], "only for --dtype int8"),
        ([*int8, "--calibration=absent"], "absent is none"),
        ([*int8, "--calibration=empty"], "no images in empty"),
        ([*int8, "--calibration=broken"], "cannot read the image broken/0.jpg"),
    ]:
        with pytest.raises(SystemExit, match=cause):
            main(["export", LAST, "out/library", *options])
    assert not any(Path("out").iterdir())


def test_the_model_card(fit, cifar_folders, capsys, monkeypatch):
    main(fit)
    accuracy = re.search(r"([\d.]+%) top-1", capsys.readouterr().out)[1]
    checkpoint, names = torch.load(LAST), ["<img src=x>", "[a](b) | *c*", "x\n```\n# y"]
    checkpoint["lit_shift"]["data"]["classes"] = names
    torch.save(checkpoint, "named.ckpt")
    main(["export", "named.ckpt", "folder"])
    monkeypatch.chdir("folder")
    card = Path("README.md").read_text("utf-8")
    assert (
        f"{accuracy} top-1" in card and "7 validation samples" in card and "crop_size: 32" in card
    )
    listed = card.partition("## Classes\n\n")[2].splitlines()
    assert listed == [f"    {label}: {json.dumps(name)}" for label, name in enumerate(names)]
    photo(1).save("photo.jpg")
    exec("".join(re.findall("```python\n(.*?)```", card, re.S)), values := {})
    assert_near(values["probabilities"], Predictor("../named.ckpt").probabilities("photo.jpg"))
