#!/bin/sh
# Install the build of torch that suits this machine. Usage: install-torch.sh PYTHON
set -eu
python=$1
version=2.13.0

if "$python" -c 'import torch' 2>/dev/null; then
    exit 0  # one that the user chose, for ROCm say
elif [ "$(uname -s)" != Linux ]; then
    "$python" -m pip install "torch==$version"  # no CUDA in these wheels
elif nvidia-smi -L 2>/dev/null | grep -q '^GPU'; then
    "$python" -m pip install "torch===$version"  # three signs, as two would also admit the CPU build
else
    # Only a version that ends in +cpu is sure to bring no CUDA wheels. Some mirrors carry it; PyTorch's index does.
    "$python" -m pip install "torch==$version+cpu" 2>/dev/null ||
        "$python" -m pip install "torch==$version+cpu" --extra-index-url https://download.pytorch.org/whl/cpu
fi
