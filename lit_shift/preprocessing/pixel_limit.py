"""Pillow's limit on an image's size, which is below what cameras make, raised while we read."""

import threading

from PIL import Image

MOST_PIXELS = 500_000_000  # multi-shot cameras make 400 million


class _RaisedLimit:
    """The limit is one global, so the last thread to leave puts the program's own value back."""

    def __init__(self) -> None:
        self.lock, self.readers, self.own = threading.Lock(), 0, Image.MAX_IMAGE_PIXELS

    def __enter__(self) -> int | None:
        with self.lock:
            if not self.readers:
                self.own = Image.MAX_IMAGE_PIXELS
                Image.MAX_IMAGE_PIXELS = self.own and max(self.own, MOST_PIXELS)
            self.readers += 1
        return Image.MAX_IMAGE_PIXELS

    def __exit__(self, *_: object) -> None:
        with self.lock:
            self.readers -= 1
            if not self.readers:
                Image.MAX_IMAGE_PIXELS = self.own


raised_limit = _RaisedLimit()
