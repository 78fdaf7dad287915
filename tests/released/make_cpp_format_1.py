"""Wrote cpp_format_1.tar.xz: files like model.bin, and what `optimize_for_inference` answered.

Run it only with a release that writes format 1: python -m tests.released.make_cpp_format_1
"""

import json
import tarfile
import tempfile
from pathlib import Path

import torch

from lit_shift.inference import export_cpp
from tests.deploy.test_library import NETWORKS, network, probabilities, write
from tests.samples import photo

assert export_cpp.FORMAT == 1
with tempfile.TemporaryDirectory() as temporary:
    work, answers = Path(temporary), {}
    photo(0).save(work / "0.png")
    for name in list(NETWORKS)[:3]:
        model, batches = network(name), [torch.randn(4, 3, 19, 19)]
        for dtype, calibration in [("float32", None), ("int8", batches)]:
            path = write(work / f"{name}.{dtype}", model, calibration=calibration)
            runner = export_cpp.planned(model, calibration)
            answers[path.name] = probabilities(runner, work / "0.png").tolist()
    (work / "answers.json").write_text(json.dumps(answers))
    with tarfile.open(Path(__file__).with_name("cpp_format_1.tar.xz"), "w:xz") as archive:
        for path in sorted(work.iterdir()):
            member = tarfile.TarInfo(path.name)
            member.size = path.stat().st_size
            with path.open("rb") as file:
                archive.addfile(member, file)
