"""Runs the headline benchmarks, and redraws the manual's tables and the README's picture.

python -m benchmarks [--redraw]

It takes about four minutes on two cores, and needs no data, a quiet machine and the extra
`benchmarks`. The results replace those in benchmarks/results/.
"""

import argparse
import subprocess
import sys

from benchmarks import picture, tables

# A file in results/: the module that writes it, and its options.
HEADLINE = {
    "head_step": "head.step --cases adamw_18000 adamw_200000 input_gradient --rounds 8",
    "train_step": "training.step addressnet_20 --no-compile --rounds 7",
    "latency": "inference.latency enhanced_addressnet_a addressnet_32 --rounds 11",
}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__.splitlines()[0])
    parser.add_argument("--redraw", action="store_true", help="run nothing, and use the files")
    for name, command in {} if parser.parse_args().redraw else HEADLINE.items():
        arguments = ["-m", *f"benchmarks.{command}".split(), f"--out={tables.RESULTS / name}.json"]
        print("python", *arguments, flush=True)
        if subprocess.run([sys.executable, *arguments], cwd=tables.ROOT, check=False).returncode:
            sys.exit(f"{name} failed, so nothing was redrawn")
    for page in tables.PAGES:
        page.write_text(tables.redrawn(page), "utf-8")
    picture.draw()


if __name__ == "__main__":
    main()
