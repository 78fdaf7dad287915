"""Finds the folders that a wheel carries inside the package and a checkout keeps beside it."""

from pathlib import Path


def bundled(name: str) -> Path:
    package = Path(__file__).resolve().parent
    return package / name if (package / name).is_dir() else package.parent / name
