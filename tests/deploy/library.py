"""Builds an exported folder, and calls its library through ctypes."""

import ctypes
import os
import subprocess
from ctypes import c_char_p, c_int, c_size_t, c_void_p

import numpy as np
import torch

SIGNATURES = {
    "load": (c_void_p, c_char_p, c_int),
    "free": (None, c_void_p),
    "num_classes": (c_int, c_void_p),
    "class_name": (c_char_p, c_void_p, c_int),
    "colour": (c_char_p, c_void_p),
    "grey_range": (c_int, c_void_p, c_void_p, c_void_p),
    "classify": (c_int, c_void_p, c_void_p, c_int, c_int, c_size_t, c_void_p, c_int),
    "forward": (c_int, c_void_p, c_void_p, c_int, c_int, c_int, c_void_p, c_int),
    "instruction_set": (c_char_p,),
    "error": (c_char_p,),
}


def run(*command, status=0, **env):
    env = {**os.environ, **env}
    result = subprocess.run(list(map(str, command)), env=env, capture_output=True, text=True)
    assert result.returncode == status, result.stdout[-2000:] + result.stderr
    return result


def build(folder, name, *options):
    run("cmake", "-S", folder, "-B", folder / name, *options)
    run("cmake", "--build", folder / name)
    return folder / name


class Library:
    def __init__(self, path):
        self.handle = ctypes.CDLL(path)
        for name, (result, *arguments) in SIGNATURES.items():
            function = getattr(self.handle, f"lit_shift_{name}")
            function.restype, function.argtypes = result, arguments

    def __call__(self, name, *arguments):
        """Raises the library's error as a ValueError."""
        result = getattr(self.handle, f"lit_shift_{name}")(*arguments)
        if name != "free" and result in (None, -1):
            raise ValueError(self.handle.lit_shift_error().decode())
        return result


class Model:
    def __init__(self, library, path, threads=1):
        self.library, self.pointer = library, library("load", os.fsencode(path), threads)
        count = self("num_classes")
        self.classes = [os.fsdecode(self("class_name", index)) for index in range(count)]

    def __call__(self, name, *arguments):
        return self.library(name, self.pointer, *arguments)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self("free")

    def classify(self, image):
        pixels, out = np.asarray(image), torch.empty(len(self.classes))
        shape = (pixels.shape[1], pixels.shape[0], pixels.strides[0])
        self("classify", pixels.ctypes.data, *shape, out.data_ptr(), len(out))
        return out

    def forward(self, x):
        out = torch.empty(len(self.classes))
        self("forward", x.data_ptr(), *x.shape, out.data_ptr(), len(out))
        return out
