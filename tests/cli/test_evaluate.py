import csv
import shutil
from html.parser import HTMLParser
from pathlib import Path

import pytest

from lit_shift.cli.main import main
from lit_shift.inference import Predictor, report
from lit_shift.inference.predictor import Prediction
from lit_shift.inference.tally import MISTAKES, ClassScore, Tally

LAST = "runs/version_0/checkpoints/last.ckpt"
FORMULA, MARKUP = "=1+1", '<script>"&'


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        assert all(value.startswith("data:") for key, value in attributes if key in ("src", "href"))

    def handle_data(self, text):
        self.texts.append(text)


def test_the_table_and_the_page_hold_the_predictors_answers(fit, cifar_folders, capsys):
    for split in ("train", "test"):
        (cifar_folders / split / "apple").rename(cifar_folders / split / FORMULA)
        (cifar_folders / split / "bear").rename(cifar_folders / split / MARKUP)
    main(fit)
    for name in (FORMULA, "café"):  # so that at least two answers are wrong
        shutil.copy(cifar_folders / "test" / MARKUP / "003.png", cifar_folders / "test" / name)
    paths = sorted(cifar_folders.glob("test/*/*.png"))
    best = [top[0].name for top in Predictor(LAST)(paths)]
    right = [name == path.parent.name for name, path in zip(best, paths, strict=True)]
    (cifar_folders / "test/café/zz.png").write_text("no image")
    capsys.readouterr()
    with pytest.raises(SystemExit, match="1 of 10 images could not be read"):
        main(["evaluate", LAST, str(cifar_folders), "--out=out"])
    assert f"{sum(right) / 9:.2%} top-1 and 100.00% top-5 on 9" in capsys.readouterr().out

    with open("out/predictions.csv", encoding="utf-8-sig", newline="") as file:
        *rows, broken = csv.DictReader(file)
    assert [row["predicted"].removeprefix("'") for row in rows] == best
    assert [row["correct"] == "1" for row in rows] == right
    assert {row["label"] for row in rows} == {f"'{FORMULA}", MARKUP, "café"}
    assert "cannot read" in broken["error"] and broken["predicted"] == ""
    page = Page(Path("out/report.html").read_text("utf-8"))
    assert MARKUP in page.texts and "script" not in page.tags and "Confusion matrix" in page.texts
    assert page.tags.count("img") == right.count(False) >= 2

    with pytest.raises(SystemExit, match="exists already"):
        main(["evaluate", LAST, str(cifar_folders), "--out=out"])
    (cifar_folders / "test/café").rename(cifar_folders / "test/tea")
    with pytest.raises(SystemExit, match=r"no class for .*tea"):
        main(["evaluate", LAST, str(cifar_folders / "test"), "--out=other"])


def test_scores_pairs_and_the_most_confident_mistakes(monkeypatch):
    tally = Tally()
    answers = [("a", "a"), ("a", "b"), ("a", "b"), ("b", "b"), ("c", "d")]
    for label, name in answers:
        tally.add(Path("x"), label, [Prediction(name, 0.5), Prediction("a", 0.1)])
    assert tally.summary() == "40.00% top-1 and 80.00% top-5 on 5 photos"
    assert tally.class_scores() == [
        ClassScore("c", 1, None, 0),
        ClassScore("a", 3, 1, 1 / 3),
        ClassScore("b", 1, 1 / 3, 1),
        ClassScore("d", 0, 0, None),
    ]
    for number in range(100):
        tally.add(Path("x"), str(number), [Prediction("z", 0.6 + number / 1000)])
    kept = [mistake.label for mistake in tally.confident_mistakes()]
    assert kept == [str(99 - place) for place in range(MISTAKES)]
    monkeypatch.setattr(report, "_figure", lambda *_: "")
    texts = Page(report.page(tally, "model", Path(), 0)).texts
    pairs = [text for text in texts[texts.index("Most confused pairs") :] if text.strip()]
    assert pairs[4:7] == ["a", "b", "2"] and "Confusion matrix" not in texts
