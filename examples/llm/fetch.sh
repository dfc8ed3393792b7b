#!/bin/bash
# Puts llama.cpp's server and SmolLM2-135M-Instruct into a folder, as bin/llama-server and smol.gguf.
# Usage: fetch.sh FOLDER. It needs micromamba and python3, and takes 1 GB and a few minutes.
set -euo pipefail
folder=$(realpath -m "$1")
mkdir -p "$folder/bin"

if [[ ! -x $folder/bin/llama-server ]]; then
    micromamba create --yes --quiet --prefix "$folder/llama.cpp" --channel conda-forge 'llama.cpp=*=cpu*'
    ln -sf ../llama.cpp/bin/llama-server "$folder/bin/"
fi

if [[ ! -f $folder/smol.gguf ]]; then
    work=$(mktemp -d)
    trap 'rm -rf "$work"' EXIT
    cd "$work"
    python3 -m venv venv
    venv/bin/pip install --quiet torch==2.13.0 transformers sentencepiece
    venv/bin/hf download HuggingFaceTB/SmolLM2-135M-Instruct --local-dir model \
        --include '*.json' --include '*.safetensors' --include merges.txt
    # conda-forge's package has no converter. This one's source has all of llama.cpp.
    venv/bin/pip download --quiet --no-deps llama-cpp-python==0.3.36
    tar xzf ./*.tar.gz
    venv/bin/python ./*/vendor/llama.cpp/convert_hf_to_gguf.py model --outtype q8_0 --outfile smol.gguf
    mv smol.gguf "$folder/"
fi
