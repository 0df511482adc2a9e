# Each target sets up the virtual environment that it needs.
PYTHON ?= python3
VENV ?= .venv
OLDEST ?= .venv-oldest
REPORT ?= gpu-report.txt
# It is followed by the interpreter, and then by what to install there.
INSTALL ?= sh -c 'exec "$$0" -m pip install "$$@"'

.PHONY: demo test test-all test-internals test-oldest lint format docs bench gpu-check

demo: $(VENV)/.tutorials
	$(VENV)/bin/python tutorials/swinunetr.py $(ARGS)

test: $(VENV)/.dev
	$(VENV)/bin/python -m pytest -n 2 --dist loadfile -m 'not slow' $(ARGS)

test-all: $(VENV)/.dev
	$(VENV)/bin/python -m pytest -n 2 --dist loadfile $(ARGS)

test-internals: $(VENV)/.test
	$(VENV)/bin/python -m pytest -n 2 --dist loadfile -m internals $(ARGS)

test-oldest: $(OLDEST)/.ready
	$(OLDEST)/bin/python -m pytest -n 2 --dist loadfile -m internals $(ARGS)

lint: $(VENV)/.dev
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy

format: $(VENV)/.dev
	$(VENV)/bin/ruff format .
	$(VENV)/bin/ruff check --fix .

docs: $(VENV)/.docs
	$(VENV)/bin/sphinx-build -q -E --fail-on-warning docs build/site
	@echo "Open build/site/index.html"

bench: $(VENV)/.dev
	set -e; for script in benchmarks/bench_*.py; do $(VENV)/bin/python $$script; done

# With the Python and torch that are there already.
gpu-check:
	$(PYTHON) -m tests.gpu_check $(REPORT)

$(VENV)/.tutorials $(VENV)/.docs $(VENV)/.test $(VENV)/.dev: $(VENV)/.%: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) $(VENV)/bin/python -e '.[$*]'
	touch $@

$(OLDEST)/.ready: pyproject.toml
	$(PYTHON) -m venv $(OLDEST)
	$(INSTALL) $(OLDEST)/bin/python -e '.[test]' 'torch==2.8.*' 'torchvision==0.23.*' 'monai==1.5.*'
	touch $@
