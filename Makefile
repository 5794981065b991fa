PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin

.PHONY: install demo test lint bench gpu gpu-experiments

install: .venv/installed

.venv/installed: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable ".[bm3d,transformers,bench,dev]"
	touch $@

demo: install
	$(BIN)/python docs/demo.py

test: install
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist loadfile

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The latest VapourSynth no longer loads this plug-in.
bench: install
	$(BIN)/python -m pip install --quiet vapoursynth==76 "vapoursynth-bm3dcpu>=2.17" || echo "VapourSynth is left out."
	$(BIN)/python -m benchmarks $(BENCH)

gpu: install
	$(BIN)/python -c "import sys, torch; torch.cuda.is_available() or sys.exit('make gpu needs a CUDA device.')"
	$(BIN)/python -m pip install --quiet bm3d-triton
	$(BIN)/python -m pytest tests/test_triton.py tests/test_second_device.py
	$(BIN)/python -m benchmarks gpu search --device cuda $(BENCH)

# The full-size runs. DATA is a folder with MNIST, CIFAR-10, Tiny-ImageNet and ImageNet photos. A second call goes on where one stopped.
gpu-experiments: install
	bash -c 'time $(BIN)/python train.py dataset=cifar10 data_dir=$(DATA) output_dir=outputs/gpu/cifar10'
	$(BIN)/python evaluate.py guard=outputs/gpu/cifar10/guard data_dir=$(DATA) suite=certified suite.certification.draws=10000
	$(BIN)/python -m benchmarks loop --guard outputs/gpu/cifar10/guard --device cuda
	$(BIN)/python -m benchmarks.detection screening --guard outputs/gpu/cifar10/guard --data-dir $(DATA) suite=repair limit=1000
	$(BIN)/python train.py dataset=cifar10 data_dir=$(DATA) experiment=hardened classifier=cifar10_hardened_large output_dir=outputs/gpu/hardened
	$(BIN)/python evaluate.py guard=outputs/gpu/hardened/guard data_dir=$(DATA) suite=adaptive limit=1000
	$(BIN)/python train.py dataset=cifar10 data_dir=$(DATA) experiment=mixed classifier@companion=cifar10_hardened_large output_dir=outputs/gpu/mixed
	$(BIN)/python evaluate.py guard=outputs/gpu/mixed/guard data_dir=$(DATA) suite=ladder limit=1000
	$(BIN)/python train.py dataset=tiny_imagenet data_dir=$(DATA) output_dir=outputs/gpu/tiny_imagenet
	$(BIN)/python evaluate.py experiment=shuffle_paper dataset=imagenet data_dir=$(DATA)
	$(BIN)/python evaluate.py experiment=leaderboard guard=outputs/gpu/cifar10/guard data_dir=$(DATA) limit=1000
	for set in mnist cifar10 tiny_imagenet; do $(BIN)/python train.py experiment=nss_paper dataset=$$set data_dir=$(DATA) || exit; done
