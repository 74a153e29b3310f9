PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct

.PHONY: run test test-pretend-gpu lint test-families test-shapes test-runtimes-quick test-vllm test-llama-cpp test-mlx test-install test-versions test-versions-quick test-gpu bench bench-gguf bench-gpu

$(VENV)/.ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint constraints.txt torch
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@

# For its interpreter, on Linux. It stands apart, or torch would import it into every run, and it is noisy at exit.
$(VENV)/triton/.ready: $(VENV)/.ready
	$(BIN)/pip install --quiet --no-deps --upgrade --target $(@D) 'triton; sys_platform == "linux"'
	mkdir -p $(@D) && touch $@

.venv-vllm/.ready: tests/vllm/install.sh
	bash tests/vllm/install.sh .venv-vllm
	touch $@

.venv-vllm-newest/.ready: tests/vllm/install_newest.sh .venv-vllm/.ready
	bash tests/vllm/install_newest.sh .venv-vllm/bin/python $(@D)
	touch $@

# The second step keeps what the first has chosen, and adds the newest tools for testing.
.venv-oldest/.ready: $(VENV)/.ready
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(@D)
	$(BIN)/uv pip install --quiet --python $(@D) --resolution lowest-direct --editable .
	$(BIN)/uv pip install --quiet --python $(@D) --editable ".[dev]"
	touch $@

# Only Hugging Face's libraries, to put in front of the usual environment. That spares CI a second torch.
$(VENV)/oldest/.ready: $(VENV)/.ready
	rm -rf $(@D)
	$(BIN)/uv pip compile --quiet --python $(BIN)/python --resolution lowest-direct pyproject.toml \
		| grep -E '^(accelerate|compressed-tensors|datasets|httpcore|httpx|huggingface-hub|tokenizers|transformers)==' \
		| $(BIN)/uv pip install --quiet --python $(BIN)/python --no-deps --target $(@D) --requirements -
	touch $@

run: $(VENV)/.ready
	$(BIN)/hf-mixq quantize $(MODEL) -o out/quickstart --runtime hf-mixq --size 90MB --bits 4,5,6,8 \
		--effort fast --num-samples 8 --seq-len 128 --overwrite
	$(BIN)/python examples/chat.py out/quickstart

test: $(VENV)/.ready
	$(BIN)/pytest -n 2

test-pretend-gpu: $(VENV)/.ready $(VENV)/triton/.ready
	$(BIN)/pytest -n 2 -m pretend_gpu

lint: $(VENV)/.ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test-families: $(VENV)/.ready
	$(BIN)/python -m tests.sweep $(TYPES)

test-shapes: $(VENV)/.ready .venv-vllm/.ready .venv-vllm-newest/.ready
	$(BIN)/python -m tests.real_shapes $(SHAPES)

# The part of test-shapes and test-llama-cpp that CI runs.
test-runtimes-quick: $(VENV)/.ready
	$(BIN)/python -m tests.real_shapes Qwen3-0.6B
	$(BIN)/pytest -n 2 -m quick

test-vllm: $(VENV)/.ready .venv-vllm/.ready .venv-vllm-newest/.ready
	$(BIN)/pytest -m vllm

test-llama-cpp: $(VENV)/.ready
	$(BIN)/pytest -n 2 -m llama_cpp

test-mlx: $(VENV)/.ready
	$(BIN)/pytest -m mlx_families

test-install: $(VENV)/.ready
	$(BIN)/pytest -m install

test-versions: .venv-oldest/.ready
	.venv-oldest/bin/pytest -n 2
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python .venv-newest
	$(BIN)/uv pip install --quiet --python .venv-newest --upgrade --editable ".[dev]"
	.venv-newest/bin/pytest -n 2

# The newer huggingface_hub, which is still installed, names a plugin that the oldest lacks.
test-versions-quick: $(VENV)/oldest/.ready
	PYTHONPATH=$(VENV)/oldest $(BIN)/pytest --disable-plugin-autoload -p xdist \
		tests/hf/test_internals.py tests/api/test_load.py

# These two install nothing. Without a finished .venv, they use the machine's own Python.
GPU_PYTHON = PYTHONPATH=src:. HF_HUB_DISABLE_PROGRESS_BARS=1 $(if $(wildcard $(VENV)/.ready),$(BIN)/python,$(PYTHON))

test-gpu:
	$(GPU_PYTHON) -m tests.gpu.check $(ARGS)

bench-gpu:
	$(GPU_PYTHON) benchmarks/gpu.py $(ARGS)

# docs/benchmarks.md describes the text files that ARGS must name.
bench: $(VENV)/.ready
	$(BIN)/python benchmarks/compare.py --model $(MODEL) $(ARGS)

bench-gguf: $(VENV)/.ready
	$(BIN)/python benchmarks/llama_cpp.py $(ARGS)
