"""Writes a folder that builds into a C library: the CPU's engine, ops/deploy/, and model.bin.

ops/deploy/library/model_file.h describes that file, and classifier.cpp reads its sections.
"""

import shutil
import struct
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
from torch import Tensor, nn

from lit_shift._bundled import bundled
from lit_shift._errors import InputError
from lit_shift.compiler.cpu import CpuRunner
from lit_shift.compiler.folding import fold
from lit_shift.preprocessing.record import Preprocessing

# Raise it with any change to the sections, or to the program's structs and packing.
FORMAT = 2
MODEL_FILE = "model.bin"
HEADER, ALIGNMENT = struct.Struct("<8sQQQ"), 64

# The files of ops/ that the library is built from; and those among them that only torch needs.
ENGINE = (
    *("index.h", "network_shapes.h", "shift_shapes.h"),
    *("cpu/isa.*", "cpu/lines.h", "cpu/span.h", "cpu/image/*", "cpu/network/*", "cpu/micro/*"),
)
TORCH_ONLY = {
    *("bindings.h", "micro.h", "gemm.h", "weight_grad.h", "row_passes.h"),
    *("nhwc.h", "nhwc_gemm.h", "nhwc_passes.h", "rounded_gemms.h"),
    *("wta.h", "scan.h", "scan_vnni.h", "search.h", "shortlist.h"),
    *("sparse_rows.h", "winners.h"),
}

Section = int | bytes | Tensor


@torch.no_grad()
def planned(model: nn.Module, calibration: Iterable[Tensor] | None = None) -> CpuRunner:
    """What `optimize_for_inference` makes on a CPU: in int8 with `calibration`, else in float32."""
    try:
        network = fold(model)
    except InputError as error:
        raise InputError(
            "--format cpp takes the networks that optimize_for_inference runs; export others as "
            f"ONNX. {error}"
        ) from error
    if calibration is None:
        return CpuRunner(model, network, torch.float32)
    return CpuRunner(model, network, torch.int8, calibration)


def write_cpp(runner: CpuRunner, record: Preprocessing, folder: Path) -> None:
    stored = packed(sections(runner, record))
    copy_sources(folder)
    (folder / MODEL_FILE).write_bytes(stored)


def copy_sources(folder: Path) -> None:
    ops = bundled("ops")
    engine = [file for pattern in ENGINE for file in ops.glob(pattern)]
    _copy([file for file in engine if file.name not in TORCH_ONLY], ops, folder / "engine")
    _copy((ops / "deploy").rglob("*"), ops / "deploy", folder)
    units = sorted(file.relative_to(folder).as_posix() for file in folder.glob("engine/**/*.cpp"))
    (folder / "engine/sources.cmake").write_text("\n  ".join(["set(engine", *units]) + ")\n")


def _copy(files: Iterable[Path], source: Path, target: Path) -> None:
    """Without their modes, since an installation may be read-only."""
    for file in files:
        if file.suffix in (".h", ".cpp", ".txt", ".md") and not file.name.startswith("."):
            copy = target / file.relative_to(source)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, copy)


def packed(named: dict[str, Section]) -> bytes:
    """The file holds the sections in this order, without their names."""
    body = bytearray()
    for section in named.values():
        if isinstance(section, int):
            section = torch.tensor(section, device="cpu")
        data = section.numpy().tobytes() if isinstance(section, Tensor) else section
        body += struct.pack("<Q", len(data))
        body += bytes(-(HEADER.size + len(body)) % ALIGNMENT)
        body += data
    return HEADER.pack(b"LITSHIFT", FORMAT, HEADER.size + len(body), zlib.crc32(body)) + body


def sections(runner: CpuRunner, record: Preprocessing) -> dict[str, Section]:
    program, (weight, bias) = runner.program, runner.head.classifier
    if weight is None:
        raise InputError(
            "--format cpp takes a head of average pooling and one linear layer; export others as "
            "ONNX"
        )
    names = [str(name) for name in record.classes or range(len(weight))][: len(weight)]
    return {
        "classes": b"".join(_c_strings(names)),
        **_record_sections(record, runner.in_chans),
        "channels_per_word": program.channels_per_word,
        "steps": program.steps,
        "groups": program.groups,
        "runs": program.runs,
        "packed_weights": program.packed_weights,
        "result_region": program.result_region,
        "result_row": program.result_row,
        "result_channels": program.result_channels,
        "result_zero_points": program.result_zero_points,
        "image_channels": runner.in_chans,
        "weight": weight[: len(names)],
        "bias": (weight.new_zeros(len(weight)) if bias is None else bias)[: len(names)],
    }


def _c_strings(names: list[str]) -> Iterator[bytes]:
    """A name that came from a folder which is not in UTF-8 gets that folder's bytes back."""
    for name in names:
        if "\0" in name:
            raise InputError(f"the class name {name!r} has a NUL, which a C string cannot hold")
        yield name.encode("utf-8", "surrogateescape") + b"\0"


def _record_sections(record: Preprocessing, channels: int) -> dict[str, Section]:
    """What the record lacks is empty or 0, and is named in `gaps`."""
    mean, std = (
        torch.tensor(values or [], dtype=torch.float32, device="cpu")
        for values in (record.mean, record.std)
    )
    if not record.gaps() and (len(mean) != channels or len(std) not in (1, channels)):
        raise InputError(
            f"the model takes {channels} channels, and the record has {len(mean)} means and "
            f"{len(std)} deviations"
        )
    return {
        "gaps": ", ".join(record.gaps()).encode(),
        "image_size": record.image_size or 0,
        "crop_size": record.crop_size or 0,
        "interpolation": (record.interpolation or "").encode(),
        "crop_mode": (record.crop_mode or "").encode(),
        "mean": mean,
        "std": std.repeat(channels) if len(std) == 1 else std,
        "colour": (record.colour or "stored").encode(),
        "grey_range": torch.tensor(record.grey_range or [], dtype=torch.float64, device="cpu"),
    }
