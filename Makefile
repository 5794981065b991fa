PYTHON ?= python3
# VapourSynth, a benchmark peer, needs Python 3.12 or 3.13.
PEER_PYTHON ?= python3.12
BIN := .venv/bin

.PHONY: install demo test lint bench gpu

install: .venv/installed

.venv/installed: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable ".[bm3d,bench,dev]"
	touch $@

demo: install
	$(BIN)/python train.py dataset=mnist5k
	$(BIN)/python evaluate.py dataset=mnist5k
	$(BIN)/python evaluate.py detector=shuffle detector.shuffles=12 limit=3

test: install
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist loadfile

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv-peers/installed:
	$(PEER_PYTHON) -m venv .venv-peers
	.venv-peers/bin/python -m pip install --quiet numpy vapoursynth==76 "vapoursynth-bm3dcpu>=2.17"
	touch $@

bench: install
	@$(MAKE) --no-print-directory .venv-peers/installed || echo "VapourSynth is left out. To include it: make bench PEER_PYTHON=/path/to/python3.12"
	$(BIN)/python -m benchmarks $(BENCH)

gpu: install
	$(BIN)/python -c "import sys, torch; torch.cuda.is_available() or sys.exit('make gpu needs a CUDA device.')"
	$(BIN)/python -m pip install --quiet bm3d-triton
	$(BIN)/python -m pytest tests/test_triton.py
	$(BIN)/python -m benchmarks gpu search --device cuda $(BENCH)
