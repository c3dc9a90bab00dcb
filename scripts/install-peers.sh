#!/bin/sh
# Make .venv-speculators and .venv-specforge for the writers in tests/peers. Usage: install-peers.sh PYTHON
# Each peer has its own environment, as their pins conflict. pip's complaints about unmet pins are harmless.
set -eu
base=$1

# Usage: install NAME 'PEER PACKAGES' DEPENDENCY...
install() {
    venv=.venv-$1
    peer=$2
    shift 2
    # The stamp lists what was installed, so that a changed pin rebuilds the environment.
    if [ "$(cat "$venv/complete" 2>/dev/null)" = "$peer $*" ]; then
        return
    fi
    "$base" -m venv --clear "$venv"
    sh scripts/install-torch.sh "$venv/bin/python"
    "$venv/bin/python" -m pip install "$@"
    # Their declared dependencies would bring a serving engine and another torch.
    # shellcheck disable=SC2086
    "$venv/bin/python" -m pip install --no-deps $peer
    echo "$peer $*" >"$venv/complete"
}

install speculators 'speculators==0.9.0 hs-connectors==0.9.0' \
    transformers==5.19.0 datasets==5.1.0 aiohttp click httpx loguru openai protobuf psutil pydantic pydantic-settings \
    rich typer
install specforge 'specforge==0.2.0 yunchang==0.6.4 triton' \
    transformers==5.8.1 accelerate datasets openai-harmony psutil pydantic requests
