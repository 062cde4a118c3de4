PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
# Tests start the command many times, and each start would compile every library again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test check

demo: .venv/core
	$(BIN)/bloodfilm demo

test: .venv/dev
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist worksteal

check: .venv/dev node_modules
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/ty check --python .venv
	$(BIN)/lint-imports
	npm run check

node_modules: package-lock.json
	npm ci
	touch $@

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/core: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --editable .
	touch $@

.venv/dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --no-compile --editable ".[dev]"
	touch $@
