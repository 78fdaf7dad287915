"""The README.md of a folder that is exported for timm."""

import json
from typing import Any

from lit_shift.preprocessing.record import Preprocessing
from lit_shift.storage.accuracy import phrases

MOST_CLASSES = 100

CARD = """\
---
library_name: timm
---

# `{name}`

A classifier of {inputs} into {count:,} classes, trained with lit_shift.

## Accuracy

{accuracy}

## Use

In this folder:

```python
import lit_shift  # registers its networks with timm
import timm

model = timm.create_model("local-dir:.", pretrained=True).eval()
```
{use}
## Preprocessing

{preprocessing}

## Classes

{classes}
"""
ON_A_PHOTO = """
timm's transform suits an upright photo of 8 bits in sRGB:

```python
from PIL import Image

transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
probabilities = model(transform(Image.open("photo.jpg").convert("{mode}"))[None]).softmax(1)
```

`Predictor` reads any photo as validation did, and names its classes:

```python
from lit_shift.inference import Predictor

print(Predictor(".")("photo.jpg"))
```
"""
OF_TAGS = """
A sample may have several of the classes, so each has its own probability: `model(rows).sigmoid()`.
"""


def _as_text(values: dict[Any, Any]) -> str:
    """JSON in a code block, in which Markdown and HTML mean nothing."""
    return "\n".join(f"    {k}: {json.dumps(v, ensure_ascii=False)}" for k, v in values.items())


def _accuracy(measured: dict[str, Any] | None) -> str:
    if not measured:
        return "The checkpoint records no validation of these weights."
    said = (
        f"{' and '.join(phrases(measured))}, on the run's "
        f"{measured['samples']:,} validation samples."
    )
    if trained_on := measured.get("trained_on"):
        said += f" It was trained on {trained_on:,} of them."
    if measured.get("unchecked"):
        said += " Whether it was trained on any of them is not known."
    return said


def model_card(
    name: str, outputs: int, record: Preprocessing, accuracy: dict[str, Any] | None
) -> str:
    names = record.classes or []
    classes = _as_text(dict(enumerate(names[:MOST_CLASSES]))) or "They have numbers, and no names."
    if names[MOST_CLASSES:]:
        classes += "\n\n`label_names` in `config.json` has them all."
    if 0 < len(names) < outputs:
        classes += f"\n\nIgnore the model's {outputs - len(names):,} further outputs."
    use, steps = "", {k: v for k, v in record.to_dict().items() if v and k != "classes"}
    if record.takes_features:
        preprocessing = f"It takes rows of features, of shape {record.shape() or 'unknown'}."
        if record.mean and (any(record.mean) or record.std != [1]):
            preprocessing += " Scale them by `mean` and `std`, under `lit_shift` in `config.json`."
    elif record.gaps():
        preprocessing = f"It takes what its training loader made.\n\n{_as_text(steps)}"
    else:
        mode = "RGB" if len(record.mean or []) == 3 else "L"
        use, preprocessing = ON_A_PHOTO.format(mode=mode), _as_text(steps)
    return CARD.format(
        name=name,
        inputs="features" if record.takes_features else "images",
        count=len(names) or outputs,
        accuracy=_accuracy(accuracy),
        use=OF_TAGS if record.multilabel else use,
        preprocessing=preprocessing,
        classes=classes,
    )
