"""`lit-shift evaluate`: shows where a model is wrong, on photos in one folder for each class."""

import argparse
import csv
import sys
import tempfile
from pathlib import Path

from tqdm import tqdm

from lit_shift._errors import InputError
from lit_shift.cli.allocator import keep_freed_images
from lit_shift.cli.options import PAGE, TABLE, given_preprocessing
from lit_shift.cli.predict import printable
from lit_shift.data import folders, layout
from lit_shift.data.held_out import held_out
from lit_shift.data.image_files import ImageFiles
from lit_shift.data.reading import cores
from lit_shift.inference import report
from lit_shift.inference.predictor import Predictor
from lit_shift.inference.tally import Tally
from lit_shift.storage import overlap, provenance

WORST = 5
COLUMNS = ("file", "label", "predicted", "probability", "correct", "in_top5", "error")


def _cell(text: str) -> str:
    """A spreadsheet would run this as a formula, unless an apostrophe comes first."""
    is_formula = text.lstrip().startswith(("=", "+", "-", "@")) or text.startswith(("\t", "\r"))
    return f"'{text}" if is_formula else text


def _labelled(root: Path, classes: list[str]) -> tuple[Path, list[tuple[Path, int]]]:
    """Of a folder with splits, the test split, or else the validation split."""
    splits = layout.find_splits(root, has_labels=False)
    folder = splits.get("test") or splits.get("val") or splits["train"]
    known = {folders.class_name(name) for name in classes}
    odd = [f for f in folders.image_folders(folder) if folders.class_name(f.name) not in known]
    if odd:
        raise InputError(f"the model has no class for {folders.some(odd)}")
    return folder, folders.labelled_files(folder, [*map(folders.class_name, classes)])


def _provenance(predictor: Predictor, folder: Path, images: ImageFiles) -> provenance.Provenance:
    """A checkpoint of format 2 has no ids, but names the folder that it split, and the share."""
    found, origin = predictor.history()
    if len(found.ids) or not found.held_out or not origin:
        return found
    if Path(origin["options"]["root"]).resolve() not in (folder.resolve(), folder.resolve().parent):
        return found
    return found.having_seen(images.ids[~held_out(images, folder, found.held_out)])


def _classify(predictor: Predictor, files: list[tuple[Path, int]], table: Path) -> Tally:
    tally = Tally()
    # Excel needs the byte-order mark to take the file for UTF-8.
    with (
        table.open("w", newline="", encoding="utf-8-sig", errors="backslashreplace") as file,
        tqdm(total=len(files), unit=" photos") as progress,
    ):
        writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
        writer.writerow(COLUMNS)
        found = predictor.outcomes([path for path, _ in files], top=5)
        for (path, label), top in zip(files, found, strict=True):
            name = predictor.classes[label]
            answer: list[object]
            if isinstance(top, InputError):
                progress.write(f"lit-shift: error: {printable(str(top))}", sys.stderr)
                answer = ["", "", "", "", str(top)]
            else:
                tally.add(path, name, top)
                hits = [int(name == own.name) for own in top]
                answer = [_cell(top[0].name), round(top[0].probability, 6), hits[0], sum(hits), ""]
            writer.writerow([_cell(str(path)), _cell(name), *answer])
            progress.update()
    return tally


def run(options: argparse.Namespace) -> None:
    out = options.out
    if taken := [out / name for name in (TABLE, PAGE) if (out / name).exists()]:
        raise InputError(f"{taken[0]} exists already")
    keep_freed_images()
    predictor = Predictor(options.checkpoint, **given_preprocessing(options))
    predictor.check_takes_images()
    folder, files = _labelled(options.photos, predictor.classes)
    images = ImageFiles(folder, files, min(cores(), 16))
    known = _provenance(predictor, folder, images)
    scored, stated = overlap.scored(len(files), images.ids, known, options.count_duplicates)
    files, remarks = [files[index] for index in scored], overlap.remarks(stated)
    try:
        out.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".draft-", dir=out) as hidden:
            tally = _classify(predictor, files, Path(hidden, TABLE))
            if not tally.photos:
                raise InputError(f"none of the images in {folder} could be classified")
            unread = len(files) - tally.photos
            page = report.page(tally, options.checkpoint, folder, unread, remarks)
            Path(hidden, PAGE).write_text(page, "utf-8", "backslashreplace")
            for name in (TABLE, PAGE):
                Path(hidden, name).replace(out / name)
    except OSError as error:
        raise InputError(f"cannot write to {out}: {error.strerror or error}") from error
    print(f"{tally.summary()} in {printable(str(folder))}{remarks}")
    if worst := [s for s in tally.class_scores()[:WORST] if s.recall is not None and s.recall < 1]:
        print("Lowest recall:", ", ".join(f"{printable(s.name)} {s.recall:.1%}" for s in worst))
    print(f"Wrote {out / PAGE} and {out / TABLE}")
    if unread:
        sys.exit(f"lit-shift: {unread} of {len(files)} images could not be read or classified")
