PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --constraint tests/constraints.txt
GPU := $(shell nvidia-smi -L >/dev/null 2>&1 && echo yes)

.PHONY: demo test lint bench

demo: .venv/.examples
	$(BIN)/python examples/train_hstu.py

test: .venv/.dev
	$(BIN)/pytest --quiet --numprocesses auto --maxprocesses 8 --dist worksteal -m "not large"
	$(if $(GPU),$(BIN)/pytest --quiet -m large)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy examples benchmarks

bench: .venv/.dev
	$(BIN)/python -m benchmarks

.venv/.examples: pyproject.toml tests/constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(INSTALL) --editable '.[examples]'
	touch $@

# torchrec asks for FBGEMM's CUDA build, which needs the NVIDIA driver, so its needs are named here.
.venv/.dev: .venv/.examples
	$(INSTALL) --editable '.[dev,triton,$(if $(GPU),fbgemm,fbgemm-cpu)]'
	$(INSTALL) tensordict torchmetrics pyre-extensions iopath
	$(INSTALL) --no-deps torchrec
	touch $@
