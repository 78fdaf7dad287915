"""An evaluation as one HTML page, which has no scripts and loads nothing."""

import base64
import io
from collections.abc import Iterable, Sequence
from html import escape
from pathlib import Path

import torch
from torchvision.transforms.functional import to_pil_image

from lit_shift.inference.tally import Mistake, Tally
from lit_shift.preprocessing.resize import Resize
from lit_shift.preprocessing.threads import on_threads

MATRIX_CLASSES, PAIRS, THUMBNAIL = 25, 50, 144
HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy"
  content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<style>
body { font: 15px/1.4 system-ui, sans-serif; max-width: 70em; margin: 2em auto; padding: 0 1em; }
p, figcaption { overflow-wrap: anywhere; }
.scroll { overflow: auto; max-height: 40em; }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; }
th, td { padding: .25em .7em; text-align: right; border-bottom: 1px solid #ddd; }
th { text-align: left; white-space: pre-wrap; }
thead th { position: sticky; top: 0; background: white; vertical-align: bottom; }
.upright { writing-mode: vertical-rl; transform: rotate(180deg); max-height: 12em; }
.photos { display: flex; flex-wrap: wrap; gap: 1em; }
figure { margin: 0; width: 144px; font-size: 13px; }
small { color: #555; }
</style>
"""


def _text(value: object) -> str:
    """`bdi` keeps a name in a right-to-left script from reordering its neighbours."""
    return f"<bdi>{escape(str(value))}</bdi>"


def _share(value: float | None) -> str:
    return "<td></td>" if value is None else f"<td>{value:.1%}</td>"


def _table(columns: Sequence[str], rows: Iterable[str]) -> str:
    head = "".join(f"<th>{column}</th>" for column in columns)
    body = "\n".join(f"<tr>{row}</tr>" for row in rows)
    return f'<div class="scroll"><table><thead><tr>{head}</tr></thead>\n{body}</table></div>'


def _matrix(tally: Tally, names: list[str]) -> str:
    def row(label: str) -> str:
        counts = [tally.pairs[label, name] for name in names]
        cells = [f"<th>{_text(label)}</th>"]
        for name, count in zip(names, counts, strict=True):
            colour = "0 150 70" if name == label else "230 50 40"
            depth = 0.6 * (count / max(sum(counts), 1)) ** 0.5
            cells.append(f'<td style="background: rgb({colour} / {depth:.2f})">{count or ""}</td>')
        return "".join(cells)

    columns = [f'<div class="upright">{_text(name)}</div>' for name in names]
    note = "<p>A row is a true class, and a column a predicted one.</p>"
    return f"<h2>Confusion matrix</h2>{note}{_table(['', *columns], map(row, names))}"


def _pairs(tally: Tally) -> str:
    rows = (
        f"<th>{_text(label)}</th><th>{_text(predicted)}</th><td>{count:,}</td>"
        for (label, predicted), count in tally.confusions(PAIRS)
    )
    return f"<h2>Most confused pairs</h2>{_table(['True class', 'Predicted', 'Photos'], rows)}"


def _figure(mistake: Mistake, folder: Path) -> str:
    square, _ = Resize(THUMBNAIL)(mistake.path, exact=False)
    to_pil_image(square).save(jpeg := io.BytesIO(), "JPEG", quality=85)
    source = f"data:image/jpeg;base64,{base64.b64encode(jpeg.getvalue()).decode()}"
    return (
        f'<figure><img src="{source}" alt="{escape(mistake.label)}"><figcaption>'
        f"{_text(mistake.label)}, taken for <b>{_text(mistake.predicted)}</b> "
        f"({mistake.probability:.1%})<br><small>{_text(mistake.path.relative_to(folder))}</small>"
        "</figcaption></figure>"
    )


def page(tally: Tally, model: str, folder: Path, unread: int, remarks: str = "") -> str:
    """`folder` holds the photos, of which `unread` could not be classified.

    `remarks` follow the accuracy.
    """
    scores = tally.class_scores()
    rows = (
        f"<th>{_text(s.name)}</th><td>{s.photos:,}</td>{_share(s.precision)}{_share(s.recall)}"
        for s in scores
    )
    names = sorted(score.name for score in scores)
    mistakes, threads = tally.confident_mistakes(), torch.get_num_threads()
    figures = "\n".join(on_threads(lambda each: _figure(each, folder), mistakes, threads))
    parts = [
        f"{HEAD}<title>Evaluation of {escape(model)}</title>",
        f"<h1>{tally.summary()}{remarks}</h1>",
        f"<p>{_text(model)} on {_text(folder)}.</p>",
        f"<p>{unread:,} more could not be classified; predictions.csv says why.</p>" * bool(unread),
        "<h2>Classes, the lowest recall first</h2>",
        _table(["Class", "Photos", "Precision", "Recall"], rows),
        _matrix(tally, names) if len(names) <= MATRIX_CLASSES else _pairs(tally),
        f'<h2>Most confident mistakes</h2><div class="photos">{figures or "None."}</div>',
    ]
    return "\n".join(parts)
