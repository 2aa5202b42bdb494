# Each target does its own set-up, in .venv.
PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint bench dist windows

demo: .venv/voxc-installed
	$(BIN)/voxc demo

test: .venv/dev-installed
	$(BIN)/pytest -n 2 $(ARGS)

# mypy knows a package by the name of its folder, so the benchmarks see voxc through a link.
lint: .venv/dev-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-logo
	$(BIN)/mypy
	mkdir -p .venv/typed && ln -sfn ../../compiler .venv/typed/voxc
	MYPYPATH=.venv/typed:runtime $(BIN)/mypy --follow-imports=silent -p benchmarks

bench: .venv/dev-installed
	$(BIN)/python -m benchmarks layers
	$(BIN)/python -m benchmarks networks
	$(BIN)/python -m benchmarks scaling

# Both wheels, each from its source archive.
dist: .venv/dist-installed
	rm -rf dist
	$(BIN)/python -m build --quiet --outdir dist .
	$(BIN)/python -m build --quiet --outdir dist runtime
	$(BIN)/twine check --strict dist/*

# Windows' Python, for the tests that run under Wine.
windows: .venv/windows-installed

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/voxc-installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/dist-installed: | $(BIN)/pip
	$(BIN)/pip install --quiet "build>=1.4" twine
	touch $@

.venv/windows-installed: pyproject.toml tests/support/wine.py | $(BIN)/pip
	$(BIN)/python tests/support/wine.py
	touch $@

# nnU-Net would bring a second PyTorch through torchvision, so the dev extra lists what it needs instead.
NNUNET := nnunetv2==2.8.1 acvl-utils==0.2.6 batchgenerators==0.25.5 batchgeneratorsv2==0.3.6 \
	dynamic-network-architectures==0.4.4 fft-conv-pytorch==1.2.0 timm==1.0.32 nnunet==1.7.1
# Its pipeline needs few of its dependencies, and dicom2nifti needs GDCM only for compressed files.
TOTALSEGMENTATOR := totalsegmentator==2.18.0 dicom2nifti==2.6.2

# OpenVINO depends on its telemetry, but runs without it.
.venv/dev-installed: pyproject.toml Makefile | $(BIN)/pip
	$(BIN)/pip install --quiet torch==2.13.0
	$(BIN)/pip install --quiet --editable ".[dev,peers]"
	$(BIN)/pip install --quiet --no-deps $(NNUNET) $(TOTALSEGMENTATOR)
	$(BIN)/pip uninstall --quiet --yes openvino-telemetry
	touch $@ .venv/voxc-installed

# What the extra `cuda` brings.
.venv/nvcc-installed: | $(BIN)/pip
	$(BIN)/pip install --quiet $(patsubst %,"nvidia-%==13.0.*",cuda-nvcc cuda-runtime cuda-crt cuda-cccl nvvm)
	touch $@
