# Every target makes .venv first if it is missing or out of date.
PYTHON ?= python3
# Options for JupyterLab, as in: make lab LAB=--no-browser
LAB ?=
# The machine that `make wheels` downloads for.
WHEELS_FOR ?= --python-version 3.12 --platform manylinux2014_x86_64 --platform manylinux_2_28_x86_64
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --no-compile --constraint constraints.txt
# pip compiles on one core, and the libraries' own tests too. A few of their files are for other Pythons, and fail.
COMPILE := $(BIN)/python -W ignore -m compileall -qq -j 0 -x '/tests?/' .venv/lib || true
PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

.PHONY: demo figures models test test-full lint export release docs bench wheels lab hooks

demo: .venv/.base
	$(BIN)/worldreps run --out out/demo

figures: .venv/.base
	$(BIN)/worldreps sweep all

models: .venv/.base
	$(BIN)/python -c 'import worldreps.pretrained as shipped; shipped._remake()'

test: lint
	$(BIN)/python tests/check_notebooks.py
	@$(BIN)/python -m compileall -q worldreps
	OMP_NUM_THREADS=1 MPLBACKEND=Agg $(BIN)/nbdev_test --n_workers 2
	$(PYTEST)

test-full: .venv/.dev
	$(PYTEST) -m full

lint: .venv/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check --quiet
	$(BIN)/mypy --num-workers 2

export: .venv/.dev
	$(BIN)/ruff format --quiet
	$(BIN)/nbdev_clean
	$(BIN)/nbdev_export

# Declare the exported code to be the released code, if it still computes the released numbers.
release: export
	OMP_NUM_THREADS=1 $(BIN)/python tests/release.py

# nbdev would install a missing Quarto with sudo, so we look for it first.
docs: .venv/.dev
	@command -v quarto >/dev/null || { echo "The site needs Quarto on PATH. Get it from quarto.org, or: conda install -c conda-forge quarto" >&2; exit 2; }
	OMP_NUM_THREADS=1 PATH="$(CURDIR)/$(BIN):$$PATH" nbdev_docs
	@echo "To read it, with its search: $(PYTHON) -m http.server --bind 127.0.0.1 --directory _docs"

bench: .venv/.dev
	$(BIN)/worldreps bench --reports reports/benchmarks

# What training and the GPU tests need besides torch, numpy, pandas, scikit-learn and safetensors, for a machine with no network.
wheels:
	$(PYTHON) -m pip download --quiet --dest dist/wheels --constraint constraints.txt --only-binary :all: $(WHEELS_FOR) \
	  chardet cloudpickle filelock psutil pydantic pytest pytest-xdist tqdm typer

lab: .venv/.lab
	WORLDREPS_RUNS="$${WORLDREPS_RUNS:-$(CURDIR)/runs}" $(BIN)/jupyter lab nbs/guide/explorer.ipynb $(LAB)

hooks: .venv/.dev
	$(BIN)/nbdev_install_hooks

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or newer is needed: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv

# On Linux, the usual PyTorch brings 2.7 GB of CUDA. With no GPU, we first try for the CPU build, which uv knows where to find.
.venv/.torch: constraints.txt | $(BIN)/pip
	@if [ "$$(uname -sm)" = "Linux x86_64" ] && ! nvidia-smi >/dev/null 2>&1; then \
	  { $(INSTALL) uv && UV_HTTP_RETRIES=0 $(BIN)/uv pip install --quiet --python $(BIN)/python --no-deps \
	    --torch-backend cpu --constraint constraints.txt torch; } 2>/dev/null \
	  || echo "The CPU build of PyTorch is out of reach, so pip will take the usual one."; \
	fi
	@touch $@

.venv/.base: pyproject.toml constraints.txt .venv/.torch
	@echo "Installing into .venv. The first time, this takes a few minutes."
	$(INSTALL) --editable .
	@$(COMPILE)
	@touch $@

.venv/.dev .venv/.lab: .venv/.%: pyproject.toml constraints.txt .venv/.torch
	@echo "Installing the $* tools into .venv."
	$(INSTALL) --editable '.[$*]'
	@$(COMPILE)
	@touch .venv/.base $@
