"""Features whose rows have several labels, from `fit` to the exports."""

import json
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch import Trainer

from lit_shift._errors import InputError
from lit_shift.cli.main import main
from lit_shift.data import FeatureDataModule
from lit_shift.inference import Predictor
from lit_shift.training import Classifier
from tests.support import OpLog

TAGS, WIDTH = 40, 48
BEST, LAST = (f"runs/version_0/checkpoints/{name}.ckpt" for name in ("best", "last"))
FIT = ["fit", "--config=features/tags", "--data.root=rows", "--data.loader=torch"]
FIT += ["--trainer.enable_progress_bar=false"]


@pytest.fixture(autouse=True)
def rows():
    """A row has the coordinates of its tags. One has none, and some have one twice."""
    random = np.random.default_rng(0)
    tags = np.where(random.random((1200, 3)) < 0.8, random.integers(TAGS, size=(1200, 3)), -100)
    tags[0] = -100
    wanted = (tags[:, :, None] == np.arange(WIDTH)).any(1).astype("f4")
    Path("rows").mkdir()
    np.save("rows/train_features.npy", features := wanted + random.normal(0, 0.05, wanted.shape))
    np.save("rows/train_labels.npy", tags)
    return features.astype("f4"), torch.from_numpy(wanted[:, :TAGS])


def layer(**settings):
    return Classifier("softmax_layer", TAGS, {"in_features": WIDTH}, **settings)


def trainer(**options):
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "logger": False}
    return Trainer(accelerator="cpu", limit_val_batches=0, max_steps=1, **quiet, **options)


@pytest.mark.parametrize("head", [[], ["--model.head.num_active=16"]])
def test_the_recipe_learns_each_tags_own_probability(rows, head, capsys):
    main([*FIT, *head, "--data.batch_size=64", "--model.lr=0.1", "--trainer.max_epochs=3"])
    summary, (features, wanted) = capsys.readouterr().out, rows
    held_out = FeatureDataModule("rows", val_fraction=0.1).split("val").rows
    shares, wanted = Predictor(LAST).probabilities(features)[held_out], wanted[held_out]
    assert len(held_out) == 120 and ((shares > 0.5) != wanted).sum() < 0.03 * wanted.sum()
    right = wanted.gather(1, shares.topk(5).indices)
    assert f"{right[:, 0].mean():.2%} precision@1, {right.mean():.2%} precision@5" in summary
    saver = next(s for k, s in torch.load(BEST)["callbacks"].items() if "val/precision@1" in k)
    assert saver["best_model_score"] >= right[:, 0].mean() - 1e-6
    data = FeatureDataModule("rows", val_fraction=0.1, loader="torch")
    (scores,) = Trainer(accelerator="cpu", logger=False).validate(
        Classifier.load_from_checkpoint(LAST), data
    )
    loss = F.binary_cross_entropy(shares, wanted, reduction="sum") / len(wanted)
    assert scores["val/loss"] == pytest.approx(loss.item(), rel=1e-3)


def test_predict_and_the_exports_give_sigmoids(rows, capsys):
    main([*FIT, "--trainer.max_epochs=1"])
    np.save("some.npy", some := rows[0][1:4])
    with torch.no_grad():
        expected = Classifier.load_from_checkpoint(BEST).model(torch.from_numpy(some)).sigmoid()
    for out in ("folder", "model.onnx"):
        main(["export", BEST, out])
    for source in (BEST, "folder"):
        capsys.readouterr()
        main(["predict", source, "some.npy", "--json", f"--top={TAGS}"])
        tops = [json.loads(line)["top"] for line in capsys.readouterr().out.splitlines()]
        found = torch.tensor([[top[str(tag)] for tag in range(TAGS)] for top in tops])
        torch.testing.assert_close(found, expected)
    card = Path("folder/README.md").read_text("utf-8")
    assert ".sigmoid()" in card and "precision@5, on the run's 120 " in card and "top-1" not in card
    session = onnxruntime.InferenceSession("model.onnx")
    assert json.loads(session.get_modelmeta().custom_metadata_map["lit_shift"])["multilabel"]
    logits = torch.from_numpy(session.run(None, {"input": some})[0])
    torch.testing.assert_close(logits.sigmoid(), expected)


def test_prepared_rows_keep_their_tags():
    main(["prepare", "features", "rows", "ready"])
    plain, ready = FeatureDataModule("rows", loader="torch"), FeatureDataModule("ready")
    assert ready.description() == plain.description() and ready.description()["multilabel"]
    torch.testing.assert_close([*ready.train_dataloader()], [*plain.train_dataloader()])
    Path("ready/val_tags.npy").unlink()
    with pytest.raises(InputError, match=r"cannot read the array .*val_tags\.npy"):
        ready.val_dataloader()


def test_only_an_untrained_bias_starts_at_the_log_odds_and_a_head_hashes(rows):
    module, data = layer(lr=0, head={"num_active": 16}), FeatureDataModule("rows", loader="torch")
    module.model.fc.bias.data[0] = 3
    with OpLog() as log:
        trainer().fit(module, data)
    assert "sparse_linear" in log.ours and module.model.fc.settings["rehash_every"] == 1
    odds = ((rows[1][data.split("train").rows].sum(0) + 0.5) / 601).logit()
    torch.testing.assert_close(module.model.fc.bias.data, odds.index_fill(0, torch.tensor(0), 3))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"mixup_alpha": 0.2}, "mixup_alpha must be 0"),
        ({"label_smoothing": 0.1}, "label_smoothing must be 0"),
        ({"head": {"cosine": True, "arc_margin": 0.5}}, "margins are for one class"),
    ],
)
def test_options_for_one_class_are_refused(settings, message):
    with pytest.raises(InputError, match=message):
        trainer().fit(layer(**settings), FeatureDataModule("rows", loader="torch"))


@pytest.mark.parametrize(
    ("split", "labels", "message"),
    [
        ("train", [[0, 1, 0], [1, 1, 0]], "a 0 or 1 for each class"),
        ("train", [[4], [2]], r"shape should be \[rows\], or lists of tags"),
        ("train", [[4, -1], [2, 3]], "padded with -100"),
        ("train", [[-100], [-100]], "must be from 0"),
        ("val", [4, 2], r"make all \[rows\], or all \[rows, n\]"),
    ],
)
def test_labels_with_no_reading_or_two_are_refused(split, labels, message):
    np.save(f"rows/{split}_features.npy", np.eye(2, WIDTH))
    np.save(f"rows/{split}_labels.npy", labels)
    with pytest.raises(InputError, match=message):
        FeatureDataModule("rows").train_dataloader()


def test_tags_and_classes_are_not_taken_for_each_other():
    module, data = layer(), FeatureDataModule("rows", loader="torch")
    with pytest.raises(InputError, match="pass a FeatureDataModule"):
        trainer().fit(layer(), data.train_dataloader())
    trainer().fit(module, data)
    np.save("rows/train_labels.npy", np.arange(1200) % TAGS)
    with pytest.raises(InputError, match="trained on several labels in a row"):
        trainer().test(module, FeatureDataModule("rows", loader="torch"))
