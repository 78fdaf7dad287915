"""The `lit-shift` command. It lies outside the package, whose import loads torch and timm.

So help and mistyped options are answered at once. `python -m lit_shift` does the same, later.
"""

import gc
import importlib.util
import sys
from collections.abc import Iterator
from contextlib import contextmanager


def main() -> None:
    spec = importlib.util.find_spec("lit_shift")
    assert spec and spec.loader
    loader = spec.loader
    package = sys.modules["lit_shift"] = importlib.util.module_from_spec(spec)

    @contextmanager
    def loading() -> Iterator[None]:
        """Imports make a million lasting objects. The collector is spared them, at the exit too."""
        gc.disable()
        loader.exec_module(package)
        yield
        gc.freeze()
        gc.enable()

    from lit_shift.cli.main import main

    main(loading=loading)


if __name__ == "__main__":
    main()
