PYTHON ?= python3
VENV ?= .venv
XLA_VENV ?= .venv-xla
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt
PYTEST := -m pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

# Tests start hundreds of processes, and each would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo lint test test-strict test-scripts test-install test-xla test-emulated-gpu test-gpu ci
.PHONY: test-transformers test-lightning docs bench bench-gpu

# pip 24.1 and later reject the metadata of Catalyst 22.4.
$(VENV)/.base: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(PIP) "pip<24.1"
	$(PIP) --editable .
	touch $@

$(VENV)/.dev: $(VENV)/.base
	$(PIP) --editable ".[lightning,catalyst,transformers,tensorboard,docs,dev]"
	touch $@

# These ship as source and import torch to build. They get a folder that only the benchmarks search, because
# accelerate and Lightning import DeepSpeed wherever they find it.
$(VENV)/.bench: $(VENV)/.dev
	$(PIP) "setuptools>=77" wheel
	DS_ACCELERATOR=cpu DS_BUILD_OPS=0 $(PIP) --no-build-isolation --no-deps --upgrade --target $(VENV)/peers \
		fairscale==0.4.13 deepspeed==0.20.3 einops hjson msgpack py-cpuinfo
	touch $@

$(XLA_VENV)/.xla: pyproject.toml tests/xla/environment.sh
	bash tests/xla/environment.sh $(XLA_VENV)
	touch $@

demo: $(VENV)/.base
	$(BIN)/shardwise train gpt

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test: lint
	$(BIN)/python $(PYTEST) --cases two $(ARGS)

docs: $(VENV)/.dev
	$(BIN)/mkdocs build --strict

test-strict: $(VENV)/.dev
	$(BIN)/python $(PYTEST) tests/engines/conformance -k 3-strict $(ARGS)

test-scripts: $(VENV)/.dev
	$(BIN)/python $(PYTEST) -m scripts $(ARGS)

test-install: $(VENV)/.dev
	$(BIN)/python -m pytest -m install $(ARGS)

test-emulated-gpu: $(VENV)/.dev
	$(BIN)/python $(PYTEST) -p tests.emulated_cuda -m gpu -k 'not on-one-gpu' $(ARGS)

# Older releases, each with what it needs in place of the environment's own.
TRANSFORMERS_4.57 := transformers==4.57.6 huggingface-hub==0.36.2 tokenizers==0.22.2 datasets==4.4.2 httpx httpcore
TRANSFORMERS_5.17 := transformers==5.17 "huggingface-hub>=1.5,<2" httpx httpcore

test-transformers: test-transformers-4.57 test-transformers-5.17

test-transformers-%: $(VENV)/.dev
	$(PIP) --no-deps --no-compile --upgrade --target $(VENV)/transformers-$* $(TRANSFORMERS_$*)
	PYTHONPATH=$(abspath $(VENV))/transformers-$* $(BIN)/python -m pytest -p no:huggingface_hub -p no:cacheprovider \
		tests/plugins/transformers/test_releases.py $(ARGS)

test-lightning: test-lightning-2.4.0 test-lightning-2.5.6

test-lightning-%: $(VENV)/.dev
	$(PIP) --no-deps --no-compile --upgrade --target $(VENV)/lightning-$* lightning==$* pytorch-lightning==$*
	PYTHONPATH=$(abspath $(VENV))/lightning-$* $(BIN)/python -m pytest -p no:cacheprovider --cases one \
		tests/plugins/lightning -k 'weights_of_one_device or resumes_under or read_our_file' $(ARGS)

# torch_xla needs torch 2.9, the oldest that is supported, so the core suite runs in its environment too.
test-xla: export PJRT_DEVICE = CPU
test-xla: export TPU_SKIP_MDS_QUERY = 1
test-xla: $(XLA_VENV)/.xla
	$(XLA_VENV)/bin/python $(PYTEST) -m xla tests/xla
	USE_TORCH_XLA=0 $(XLA_VENV)/bin/python $(PYTEST) tests/engines --ignore tests/engines/planning -m 'not gpu' $(ARGS)

# Every test runs, without the cases that repeat others. In each further setting it runs once more.
ci: $(VENV)/.dev
	$(MAKE) --jobs 2 docs $(XLA_VENV)/.xla
	$(MAKE) test ARGS="--cases each-value -m 'not gpu and not xla' --durations 20"
	$(MAKE) test-strict ARGS='--cases one'
	$(MAKE) test-emulated-gpu ARGS='--cases one tests/engines/conformance tests/test_emulated_cuda.py'
	$(MAKE) --jobs 2 --output-sync test-transformers test-lightning
	$(MAKE) test-xla ARGS='--cases one -m "not gpu and not scripts"'

bench: $(VENV)/.bench
	$(BIN)/python -m benchmarks.run $(ARGS)

# These two install nothing: they try this checkout with the torch that $(PYTHON) has.
BARE := PYTHONPATH="$(CURDIR)/src$${PYTHONPATH:+:$$PYTHONPATH}" $(PYTHON)

test-gpu:
	PYTEST_TIMEOUT=60 $(BARE) -m pytest -m gpu --minutes 6 $(ARGS)

bench-gpu:
	$(BARE) -m benchmarks.run gpu $(ARGS)
