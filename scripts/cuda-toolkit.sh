#!/bin/sh
# Installs NVIDIA's own wheels of nvcc into the virtual environment $1, in the CUDA version of its
# torch, and prints their CUDA_HOME.
set -eu

venv=$(cd "$1" && pwd)
version=$("$venv/bin/python" -c 'import torch; print(torch.version.cuda or "")')
if [ -z "$version" ]; then
    echo "This torch has no CUDA, which some tests compile for. Run the others with:" >&2
    echo "$1/bin/pytest -m 'not toolkit'" >&2
    exit 1
fi
"$venv/bin/python" -m pip install "cuda-toolkit[nvcc,cccl]==$version.*" >&2
cd "$venv"/lib/python*/site-packages/nvidia/cu[0-9][0-9]
# The linker looks for the name without a version, which the wheel lacks.
ln -sf "$PWD"/lib/libcudart.so.?? lib/libcudart.so
pwd
