"""Tells a sound checkpoint from a damaged or diverged one."""

import os
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

import torch
from torch import Tensor, nn

from lit_shift._errors import InputError


def check_crc(file: IO[bytes], name: object) -> None:
    """`torch.load` ignores the checksums that `torch.save` writes. The file is left rewound."""
    try:
        if file.read(2) != b"PK":  # torch's older format has none
            return
        with zipfile.ZipFile(file) as archive:
            # They are all zero after `torch.serialization.set_crc32_options(False)`.
            damaged = any(entry.CRC for entry in archive.infolist()) and archive.testzip()
        if damaged:
            raise zipfile.BadZipFile(f"bad CRC for {damaged}")
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError) as error:
        raise InputError(f"cannot read the checkpoint {name}: it is damaged ({error})") from error
    finally:
        file.seek(0)


def check_local_file(path: object) -> None:
    """Checks the CRCs if `path` names a file here, and leaves anything else to its loader."""
    if isinstance(path, str | Path) and os.path.isfile(path):
        with open(path, "rb") as file:
            check_crc(file, path)


def weights_are_finite(tensors: Mapping[str, Any]) -> bool:
    """Masks are left out, since they may hold -inf by design."""
    ends = [
        torch.stack(tensor.detach().aminmax()).isfinite().all()
        for name, tensor in tensors.items()
        if isinstance(tensor, Tensor) and tensor.is_floating_point() and tensor.numel()
        if "mask" not in name.rpartition(".")[2]
    ]
    return not ends or bool(torch.stack([end.to(ends[0].device) for end in ends]).all())


def check_finite(model: nn.Module, name: object) -> None:
    if not weights_are_finite(model.state_dict()):
        raise InputError(f"{name} has NaN or infinite weights: its run diverged")
