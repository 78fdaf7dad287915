"""No result counts a training photo as held out, unless it says so."""

import shutil

import pytest
import torch

from lit_shift.data import ImageFolderDataModule
from lit_shift.storage import provenance
from lit_shift.training import Classifier
from lit_shift.training.scores import Scores
from tests.samples import CLASSES, photo
from tests.training.support import last, tiny

pytestmark = pytest.mark.filterwarnings("ignore:.*are training samples too")


def add(folder, numbers):
    for label, name in enumerate(CLASSES):
        (folder / name).mkdir(parents=True, exist_ok=True)
        for number in numbers:
            photo(label, number, (8, 8)).save(folder / name / f"{folder.name}{number}.png")


def photos(root, **options):
    return ImageFolderDataModule(root, 6, 8, 8, num_workers=0, loader="torch", **options)


def counts(metrics):
    names = ("left_out", "trained_on", "unchecked")
    return {key: int(value) for key, value in metrics.items() if key.endswith(names)}


@pytest.fixture
def run(trainer, tmp_path):
    add(tmp_path / "a/train", range(4))
    add(tmp_path / "a/val", range(4, 6))
    (run := trainer(max_epochs=1)).fit(tiny(), photos(tmp_path / "a"))
    assert not counts(run.callback_metrics)
    return run


def test_training_photos_that_join_a_held_out_split_change_no_score(run, trainer, tmp_path):
    def scores(call, data):
        return call(tiny(), data, ckpt_path=last(run), verbose=False)[0]

    add(tmp_path / "b/train", [9])
    add(tmp_path / "b/val", range(1, 6))
    root, later = tmp_path / "b", trainer(logger=False)
    for call, split in ((later.validate, "val"), (later.test, "test")):
        found = scores(call, photos(root))
        assert counts(found) == {f"{split}/left_out": 9}
        assert found[f"{split}/loss"] == pytest.approx(run.callback_metrics["val/loss"].item())
    for data in (photos(root, count_duplicates=True), photos(root).val_dataloader()):
        assert counts(scores(later.validate, data)) == {"val/trained_on": 9}
    assert counts(scores(later.validate, photos(tmp_path / "a/train"))).keys() == {"val/trained_on"}


def test_validation_reads_no_training_photo(run, trainer, tmp_path):
    trainer(logger=False).validate(tiny(), data := photos(tmp_path / "a"), last(run), False)
    assert [key[0] for key in data._listings] == ["val"]


def test_a_later_run_leaves_out_what_it_or_an_earlier_one_trained_on(run, trainer, tmp_path):
    add(tmp_path / "b/train", range(6, 8))
    add(tmp_path / "b/val", range(3, 7))
    for module, path in ((tiny(), last(run)), (Classifier(initial_checkpoint=last(run)), None)):
        (later := trainer(max_epochs=2)).fit(module, photos(tmp_path / "b"), ckpt_path=path)
        assert counts(later.callback_metrics) == {"val/left_out": 6}
        assert len(provenance.of(torch.load(last(later))).ids) == 18


def test_a_users_own_loader_leaves_the_record_incomplete(run, trainer, tmp_path):
    module, batches = (
        Classifier(initial_checkpoint=last(run)),
        [(torch.rand(2, 3, 8, 8), torch.arange(2))],
    )
    trainer(max_epochs=1).fit(module, torch.utils.data.DataLoader(batches, None))
    (found,) = trainer(logger=False).validate(module, photos(tmp_path / "a"), verbose=False)
    assert counts(found) == {"val/unchecked": 6}


def test_on_the_test_split_the_best_is_the_last(trainer, data):
    (run := trainer(max_epochs=3)).fit(tiny(lr=0.0), data)
    assert torch.load(last(run).with_name("best.ckpt"))["epoch"] == 2
    assert run.checkpoint_callback.best_model_path == str(last(run))


@pytest.mark.parametrize(
    ("scores", "epoch"), [([0.2, 0.9, 0.5, 0.6], 1), ([0.2, 0.5, 0.9, 0.6], 2)]
)
def test_the_best_is_that_of_the_whole_run(trainer, data, tmp_path, monkeypatch, scores, epoch):
    def score(self, module, hits):
        module.log(f"{self.split}/top1", scores[module.current_epoch], batch_size=1)

    monkeypatch.setattr(Scores, "log_hits", score)
    data.validates_on_test = False
    (first := trainer(max_epochs=2)).fit(tiny(), data)
    moved = shutil.move(last(first).parent, tmp_path / "moved")
    (second := trainer(max_epochs=4)).fit(tiny(), data, ckpt_path=f"{moved}/last.ckpt")
    best = last(second).with_name("best.ckpt")
    assert sorted(best.parent.iterdir()) == [best, last(second)]
    assert second.checkpoint_callback.best_model_path == str(best)
    assert torch.load(best)["epoch"] == epoch
