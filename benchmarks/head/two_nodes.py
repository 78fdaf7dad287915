"""Runs `lit-shift fit` with a sharded head as two nodes on this machine, and resumes it on one.

python -m benchmarks.head.two_nodes [OPTIONS OF FIT]

The two nodes train the first epoch of the recipe demo/glyphs, and one process trains the second.
"""

import os
import re
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.common import harness

HEAD = "{shard: true, cosine: true, scale: 16, arc_margin: 0.1, num_active: 12}"


def start(folder: str, options: list[str], **env: object) -> subprocess.Popen:
    command = [sys.executable, "-m", "lit_shift", "fit", "--config=demo/glyphs", *options]
    command += [f"--trainer.default_root_dir={folder}", "--trainer.enable_progress_bar=false"]
    variables = {**os.environ, **{key: str(value) for key, value in env.items()}}
    return subprocess.Popen(command, env=variables, stdout=subprocess.PIPE, text=True)


def accuracy(*processes: subprocess.Popen) -> float:
    """The held-out top-1 that the first one prints."""
    outputs = [process.communicate()[0] for process in processes]
    if any(process.returncode for process in processes):
        raise SystemExit("a process failed")
    return float(re.findall(r"([\d.]+)% top-1", outputs[0])[0])


def main() -> None:
    args, extra = harness.parser(__doc__).parse_known_args()
    options = [f"--model.head={HEAD}", "--model.optimizer=adamw", "--model.lr=0.003"]
    options += ["--model.schedule=steps", "--trainer.accelerator=cpu", *extra]
    with socket.create_server(("127.0.0.1", 0)) as unused:
        address = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": unused.getsockname()[1]}
    with tempfile.TemporaryDirectory() as folder:
        two = [
            *options,
            "--trainer.max_epochs=1",
            "--trainer.num_nodes=2",
            "--trainer.strategy=ddp",
        ]
        nodes = [start(folder, two, NODE_RANK=n, OMP_NUM_THREADS=1, **address) for n in range(2)]
        results = {"top1_on_two_nodes": accuracy(*nodes)}
        (last,) = Path(folder).rglob("last.ckpt")
        one = [*options, "--trainer.max_epochs=2", f"--ckpt_path={last}"]
        results["top1_resumed_on_one"] = accuracy(start(folder, one))
    print(results)
    harness.save({"options": options, **results}, args.out)


if __name__ == "__main__":
    main()
