"""The names of a validation's two scores, in logs and checkpoints and as people read them."""

from collections.abc import Mapping
from typing import Any

OF_CLASSES, OF_TAGS = ("top1", "top5"), ("precision@1", "precision@5")


def scores(values: Mapping[str, Any], prefix: str = "") -> dict[str, float]:
    """Those among `values`, without the prefix."""
    names = (name for name in (*OF_CLASSES, *OF_TAGS) if prefix + name in values)
    return {name: float(values[prefix + name]) for name in names}


def phrases(values: Mapping[str, Any], prefix: str = "") -> list[str]:
    found = scores(values, prefix).items()
    return [f"{value:.2%} {name.replace('top', 'top-')}" for name, value in found]
