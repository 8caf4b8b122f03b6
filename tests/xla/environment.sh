#!/usr/bin/env bash
# Builds the environment of the XLA tests, or brings it up to date: environment.sh FOLDER
# torch_xla 2.9 loads only under torch 2.9, so it cannot share the main environment.
set -euo pipefail

if [ $# -ne 1 ]; then
    echo "usage: $0 FOLDER" >&2
    exit 2
fi
folder=$(realpath -m "$1")
root=$(realpath "$(dirname "$0")/../..")
python=$folder/bin/python

if [ ! -x "$python" ]; then
    # conda-forge has a build for the CPU alone, where pip's brings gigabytes of CUDA libraries.
    if ! { command -v micromamba >/dev/null &&
        micromamba create --yes --quiet --prefix "$folder" --override-channels --channel conda-forge \
            python=3.11 'pytorch=2.9.*=cpu*' pip; }; then
        "${PYTHON:-python3}" -m venv "$folder"
    fi
fi

# pip 24.1 and later reject the metadata of Catalyst 22.4.
"$python" -m pip install --quiet "pip<24.1"
"$python" -m pip install --quiet "torch==2.9.*" --editable "$root[xla,lightning,catalyst]" \
    hypothesis psutil pytest pytest-timeout pytest-xdist transformers
