VERSION := $(shell cat .python-version)
PYTHON ?= python$(VERSION)
# The directory that holds xrays/, dicom/ and not-frontal.parquet; see docs/data.md.
DATA ?= ../shared/data
# PyPI's torch for Linux brings 4 GB of CUDA libraries. Without an NVIDIA GPU, this index is tried first; empty skips it.
TORCH_INDEX ?= $(if $(filter Linux,$(shell uname)),$(if $(shell nvidia-smi --list-gpus 2>/dev/null | grep ^GPU),,https://download.pytorch.org/whl/cpu))
BIN := .venv/bin
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist worksteal

.PHONY: install demo test mypy pytest test-fast results bench release

install: .venv/installed

.venv/installed: pyproject.toml requirements.txt
	@command -v "$(PYTHON)" >/dev/null || { echo "Needs Python $(VERSION). Install it, as with 'uv python install $(VERSION)', or name it: make PYTHON=/path/to/python"; exit 1; }
	$(PYTHON) -m venv .venv
ifneq ($(TORCH_INDEX),)
	$(BIN)/python -m pip install --no-deps --retries 1 --timeout 10 --index-url "$(TORCH_INDEX)" --constraint requirements.txt torch torchvision 2>/dev/null \
		|| echo "$(TORCH_INDEX) has no CPU build of torch for this Python, or is unreachable. Installing the default build."
endif
	$(BIN)/python -m pip install --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/python app.py $(ARGS)

test: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(MAKE) --no-print-directory --jobs 2 mypy pytest

# mypy takes minutes on one core without its cache, so `test` runs these two at the same time.
mypy: install
	$(BIN)/mypy

pytest: install
	$(PYTEST) $(ARGS)

test-fast: install
	$(PYTEST) -m 'not (integration or browser or network or slow)' $(ARGS)

results: install
	$(BIN)/python scripts/results.py --data "$(DATA)" $(ARGS)

bench: install
	$(BIN)/python benchmarks/speed.py --data "$(DATA)" $(ARGS)

release: install
	$(if $(ORG),,$(error Name the Hub account or organisation: make release ORG=name))
	$(BIN)/python train/release.py --org "$(ORG)" --data "$(DATA)/xrays" $(ARGS)
