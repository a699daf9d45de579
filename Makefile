PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --constraint tests/constraints.txt $(PIP_FLAGS)
GPU := $(shell nvidia-smi -L >/dev/null 2>&1 && echo yes)
PYTEST := pytest --quiet --numprocesses auto --maxprocesses 8 --dist worksteal -m "not large"
# What to do where Triton or FBGEMM has no wheel, as on macOS. CI makes it an error.
NO_WHEEL ?= echo "That package is optional: the tests that need it will be skipped."

.PHONY: demo test test-latest test-compile lint bench

demo: .venv/.examples
	mkdir -p build/demo
	$(BIN)/python examples/logs.py > build/demo/synthetic.csv
	$(BIN)/jagged train build/demo/synthetic.csv --out build/demo/model.pt --epochs 15
	$(BIN)/jagged recommend build/demo/model.pt --user u0 u1 --top 5

test: .venv/.dev
	$(BIN)/$(PYTEST)
	$(if $(GPU),$(BIN)/pytest --quiet -m large)

# The CPU suite on the newest torch and its Triton. FBGEMM trails torch, so it is left out.
test-latest:
	test -x .venv-latest/bin/pip || $(PYTHON) -m venv .venv-latest
	.venv-latest/bin/pip install --quiet --upgrade torch --editable '.[dev]'
	.venv-latest/bin/pip install --quiet --upgrade torch triton || $(NO_WHEEL)
	CUDA_VISIBLE_DEVICES= .venv-latest/bin/$(PYTEST)

# Every kernel and tile rule for every chip. It needs no GPU, and about two hours of one core.
test-compile: .venv/.dev
	$(BIN)/python tests/compile_kernels.py

lint: .venv/.tools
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

.venv/.tools: pyproject.toml tests/constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(INSTALL) --editable '.[dev]'
	touch $@ .venv/.examples

# torchrec asks for FBGEMM's CUDA build, which needs the NVIDIA driver, so its needs are named here.
.venv/.dev: .venv/.tools
	$(INSTALL) triton || $(NO_WHEEL)
	$(INSTALL) $(if $(GPU),fbgemm-gpu,fbgemm-gpu-cpu) tensordict torchmetrics pyre-extensions iopath \
		&& $(INSTALL) --no-deps torchrec || $(NO_WHEEL)
	touch $@
