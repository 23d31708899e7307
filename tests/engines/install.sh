#!/usr/bin/env bash
# Installs SGLang and vLLM for the tests that need no GPU.
#
#   tests/engines/install.sh PYTHON FOLDER
#   PYTHONPATH=FOLDER/sglang PYTHON -m tests.fake_cuda PYTHON -m pytest -m sglang
#   PYTHONPATH=FOLDER/vllm   PYTHON -m tests.fake_cuda PYTHON -m pytest -m vllm
#
# PYTHON is a Python with pip, torch and transformers, and stays as it is. Each engine gets a
# folder of its own, because their pins conflict. It holds what importing the engine takes, without
# the kernel packages and the torch that the engine pins, so it cannot serve a model.
set -euo pipefail

if [[ $# -ne 2 ]]; then
    echo "usage: $0 PYTHON FOLDER" >&2
    exit 2
fi
python=$1
folder=$2

# Torchvision's releases follow torch's, 15 minor versions ahead.
torchvision=$("$python" -c '
from importlib.metadata import version
minor = int(version("torch").split(".")[1])
print(f"torchvision==0.{minor + 15}.*")')

# Prints each name with the version range that the engine asks for, if it asks for one.
as_pinned() {
    PYTHONPATH=$1 "$python" - "${@:2}" <<'PYTHON'
import sys
from importlib.metadata import requires
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

engine, *names = sys.argv[1:]
needs = [Requirement(line) for line in requires(engine)]
pins = {
    canonicalize_name(need.name): need.specifier
    for need in needs
    if need.marker is None or need.marker.evaluate({"extra": ""})
}
print(*(f"{name}{pins.get(name, '')}" for name in names), sep="\n")
PYTHON
}

# install ENGINE VERSION "PACKAGES THAT WOULD PULL IN TORCH" "OTHER PACKAGES"
install() {
    local engine=$1 target=$folder/$1 stamp wanted
    stamp="$* $torchvision $("$python" -V)"
    if [[ -f $target/.installed && $(<"$target/.installed") == "$stamp" ]]; then
        return
    fi
    local pip=("$python" -m pip install --quiet --no-compile --no-warn-conflicts --upgrade
        --only-binary=:all: --target "$target")
    "${pip[@]}" --no-deps "$engine==$2" "$torchvision"
    # shellcheck disable=SC2086
    wanted=$(as_pinned "$target" "$engine" $3)
    "${pip[@]}" --no-deps --requirement /dev/stdin <<<"$wanted"
    # shellcheck disable=SC2086
    wanted=$(as_pinned "$target" "$engine" $4)
    "${pip[@]}" --requirement /dev/stdin <<<"$wanted"
    echo "$stamp" >"$target/.installed"
}

both="aiohttp apache-tvm-ffi blake3 einops fastapi jsonschema loguru msgspec nvidia-ml-py openai
    partial-json-parser pillow prometheus-client psutil pybase64 python-multipart pyzmq requests
    sentencepiece setproctitle uvicorn uvloop watchfiles"

install sglang 1.0.1 "compressed-tensors gguf soundfile torch-memory-saver xgrammar" \
    "$both cffi dill meteorjson zstandard" &
sglang=$!
install vllm 0.35.0 "compressed-tensors xgrammar" \
    "$both cachetools cbor2 cloudpickle ijson llguidance model-hosting-container-standards orjson
    oss-harmony prometheus-fastapi-instrumentator py-cpuinfo" &
vllm=$!
failed=0
wait "$sglang" || failed=1
wait "$vllm" || failed=1
exit "$failed"
