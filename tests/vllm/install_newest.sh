#!/bin/sh
# Unpacks the newest vLLM for the tests of its loaders: install_newest.sh PYTHON FOLDER. It takes 0.6 GB.
# PYTHON is that of install.sh's environment, which has torch and the other requirements; FOLDER goes in front of it on
# PYTHONPATH. vLLM's own requirements would bring a CUDA torch and gigabytes of kernels, none of which a loader runs.
set -eu

usage="Give an interpreter and a folder, as in: $0 .venv-vllm/bin/python .venv-vllm-newest"
python=${1:?$usage}
folder=${2:?$usage}
# After vLLM come those of its requirements that the environment lacks, or has in another version and loaders use.
"$python" -m pip install --quiet --no-deps --no-compile --upgrade --target "$folder" \
    vllm==0.36.0 compressed-tensors==0.20.1 humming-kernels==0.1.20 transformers==5.27.1 meteorjson==3.13.0
