"""Measures the library that `lit-shift export --format cpp` writes.

python -m benchmarks.inference.deploy start PHOTOS [--onnx-headers FOLDER]
python -m benchmarks.inference.deploy agreement|address|thread PHOTOS --checkpoint CHECKPOINT

`start` has its size, and Enhanced-A's first answer from process start. `agreement` compares its
classes with Predictor's, and the last two run it under a sanitizer. PHOTOS has train/ and val/, and
the checkpoint was trained on them. --work keeps the builds. --out keeps other stages' results.

In `start` the files are in the page cache. Our side decodes and scales a small JPEG. ONNX Runtime
is given the prepared input, and a graph that it has optimised before.
"""

import argparse
import json
import os
import platform
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import onnxruntime
import torch

from benchmarks.common import harness
from benchmarks.common.runtimes import realistic
from lit_shift.cli.main import main as lit_shift
from lit_shift.data import folders
from lit_shift.inference import Predictor
from lit_shift.inference.export import onnx_bytes
from lit_shift.inference.export_cpp import copy_sources, planned, write_cpp
from lit_shift.inference.sliced import with_sliced_shifts
from lit_shift.preprocessing.record import Preprocessing

HERE, THREADS, ROUNDS = Path(__file__).parent, 2, 21
TIE = 1e-5  # between the two highest probabilities
IN_PYTHON = """
import sys, numpy, onnxruntime
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = int(sys.argv[3])
options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
x = numpy.fromfile(sys.argv[2], numpy.float32).reshape(1, 3, 224, 224)
print(onnxruntime.InferenceSession(sys.argv[1], options).run(None, {"input": x})[0].argmax())
"""


def run(*command: Any, **env: str) -> str:
    """Any failure ends the benchmark, and so does a sanitizer's report."""
    words = list(map(str, command))
    result = subprocess.run(words, env=os.environ | env, capture_output=True, text=True)
    if result.returncode or "Sanitizer" in result.stderr:
        raise SystemExit(f"{words[0]} ended with {result.returncode}:\n{result.stderr}")
    return result.stdout


def built(work: Path, name: str, *options: str) -> Path:
    if not (work / "sources").exists():
        copy_sources(work / "sources")
    run("cmake", "-S", work / "sources", "-B", work / name, *options)
    run("cmake", "--build", work / name)
    return work / name


def onnx_sides(model: Any, x: torch.Tensor, work: Path, headers: Path | None) -> dict[str, list]:
    graph, prepared = work / "optimised.onnx", work / "input.f32"
    if not graph.exists():
        options = onnxruntime.SessionOptions()
        options.optimized_model_filepath, options.log_severity_level = str(graph), 3
        onnxruntime.InferenceSession(onnx_bytes(with_sliced_shifts(model), x), options)
    x.numpy().tofile(prepared)
    name = f"ONNX Runtime {onnxruntime.__version__}"
    sides = {f"{name}, Python": [sys.executable, "-c", IN_PYTHON]}
    if headers:  # the wheel has the library, and lacks these
        if not (link := work / "libonnxruntime.so.1").exists():
            link.symlink_to(next(Path(onnxruntime.__path__[0]).glob("capi/libonnxruntime.so.*")))
        flags = ["-O2", f"-I{headers}", link, f"-Wl,-rpath,{work}"]
        run("g++", HERE / "first_answer_onnx.cpp", *flags, "-o", work / "onnx")
        sides[f"{name}, C++"] = [work / "onnx"]
    return {name: [*command, graph, prepared, THREADS] for name, command in sides.items()}


def start(args: argparse.Namespace, work: Path) -> dict[str, Any]:
    model, _ = realistic("enhanced_addressnet_a")
    record, photos = Preprocessing.of_timm_model(model), list(folders.image_files(args.photos))[:8]
    squares, excess = record.resize().batch(photos)
    x, build = record.crop()(squares, excess=excess), built(work, "release")
    run("g++", "-O2", HERE / "spawn.cpp", "-o", work / "spawn")

    sides, expected = {}, {}
    for dtype, runner in [("float32", planned(model)), ("int8", planned(model, [x]))]:
        write_cpp(runner, record, work / dtype)
        for threads in (1, THREADS):
            name, options = f"{dtype}, {threads} threads", ["--top=1", f"--threads={threads}"]
            sides[name] = [build / "classify", *options, work / dtype / "model.bin", photos[0]]
            expected[name] = int(runner(x[:1]).argmax())
    peers = onnx_sides(model, x[:1], work, args.onnx_headers)
    sides, expected = sides | peers, expected | dict.fromkeys(peers, int(model(x[:1]).argmax()))

    found: dict[str, Any] = {name: {"ms": [], "megabytes": []} for name in sides}
    for _ in range(args.rounds + 1):  # the first fills the page cache
        for name, command in sides.items():
            *_, label, ms, kilobytes = run(work / "spawn", *command).split()
            if int(label) != expected[name]:
                raise SystemExit(f"{name} gives class {label}, and not {expected[name]}")
            found[name]["ms"].append(float(ms))
            found[name]["megabytes"].append(int(kilobytes) * 1024 / 1e6)
    library = build / "liblit_shift.so"
    return {
        "library_bytes": library.stat().st_size,
        "links": re.findall(r"NEEDED.*\[(.*)\]", run("readelf", "--dynamic", library)),
        "model_bytes": {t: (work / t / "model.bin").stat().st_size for t in ("float32", "int8")},
        "onnx_bytes": (work / "optimised.onnx").stat().st_size,
        "first_answer": {
            name: {unit: harness.quartiles(values[1:]) for unit, values in own.items()}
            for name, own in found.items()
        },
    }


def exported(args: argparse.Namespace, work: Path) -> dict[str, Path]:
    int8 = ["--dtype=int8", f"--calibration={args.photos / 'train'}"]
    for dtype, options in [("float32", []), ("int8", int8)]:
        if not (out := work / f"trained_{dtype}").exists():
            lit_shift(["export", str(args.checkpoint), str(out), "--format=cpp", *options])
    return {dtype: work / f"trained_{dtype}/model.bin" for dtype in ("float32", "int8")}


def classified(program: Path, model: Path, photos: list[Path], classes: list[str]) -> torch.Tensor:
    lines = run(program, f"--threads={THREADS}", f"--top={len(classes)}", model, *photos)
    found = {(path, name): p for path, p, name in (line.split("\t") for line in lines.splitlines())}
    return torch.tensor([[float(found[str(path), name]) for name in classes] for path in photos])


def agreement(args: argparse.Namespace, work: Path) -> dict[str, Any]:
    predictor, photos = Predictor(args.checkpoint), list(folders.image_files(args.photos))
    expected, classes = predictor.probabilities(photos), predictor.classes
    labels = torch.tensor([classes.index(path.parent.name) for path in photos])
    held_out = torch.tensor([path.is_relative_to(args.photos / "val") for path in photos])
    first, second = expected.topk(2).values.T
    results: dict[str, Any] = {"photos": len(photos), "ties": int((first - second < TIE).sum())}
    for dtype, model in exported(args, work).items():
        actual = classified(built(work, "release") / "classify", model, photos, classes)
        results[dtype] = {
            "other_class": int((actual.argmax(1) != expected.argmax(1)).sum()),
            "largest_difference": (actual - expected).abs().max().item(),
            "val_top1": round((actual.argmax(1) == labels)[held_out].float().mean().item(), 4),
        }
    return results


def sanitized(args: argparse.Namespace, work: Path) -> dict[str, Any]:
    """The example runs on the photos, and the tests' program calls from several threads at once."""
    flags = ["-O1", f"-fsanitize={args.stage}"]
    build = built(
        work, args.stage, "-DCMAKE_BUILD_TYPE=None", f"-DCMAKE_CXX_FLAGS={' '.join(flags)}"
    )
    link = [f"-I{work}/sources/include", f"-L{build}", f"-Wl,-rpath,{build}", "-llit_shift"]
    run("g++", *flags, HERE.parents[1] / "tests/deploy/stress.cpp", *link, "-o", build / "stress")
    photos, models = list(folders.image_files(args.photos / "val")), exported(args, work).values()
    fixed_addresses = ["setarch", platform.machine(), "-R"]
    for model in models:
        run(*fixed_addresses, build / "classify", f"--threads={THREADS}", model, *photos)
    for isa in ("", "baseline"):
        if run(*fixed_addresses, build / "stress", 2, *models, LIT_SHIFT_ISA=isa) != "ok\nok\n":
            raise SystemExit("a call failed")
    return {"clean": True, "photos": len(photos)}


STAGES = {"start": start, "agreement": agreement, "address": sanitized, "thread": sanitized}


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("stage", choices=STAGES)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--checkpoint", type=Path)
    parser.add_argument("--onnx-headers", type=Path, help="the folder of onnxruntime_cxx_api.h")
    parser.add_argument("--rounds", type=int, default=ROUNDS)
    parser.add_argument("--work", type=Path, help="(default: a temporary folder)")
    args = parser.parse_args()
    if args.stage != "start" and not args.checkpoint:
        parser.error(f"{args.stage} needs --checkpoint")
    with tempfile.TemporaryDirectory() as temporary:
        found = STAGES[args.stage](args, (args.work or Path(temporary)).absolute())
    print(json.dumps(found, indent=1))
    earlier = json.loads(args.out.read_text()) if args.out and args.out.exists() else {}
    harness.save(
        {**earlier, args.stage: found, "hardware": harness.hardware() | {"threads": THREADS}},
        args.out,
    )


if __name__ == "__main__":
    main()
