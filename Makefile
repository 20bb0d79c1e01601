# Each target sets up what it needs in .venv, from nothing but python3.
PYTHON ?= python3
BIN := .venv/bin
UV := .venv-uv/bin/uv
INSTALL := $(UV) pip install --quiet --compile-bytecode --python $(BIN)/python -c constraints.txt
BENCHMARKS := iteration defaults hmm latent_class optima advi evidence linear mixed logistic state_space \
	factorial topics user_model runner scale everything

.PHONY: demo test test-full lint benchmarks reports constraints

demo: .venv/run.stamp
	$(BIN)/emvb demo --out emvb-demo

test: .venv/dev.stamp
	$(BIN)/pytest -n auto --maxprocesses 4 --dist worksteal -m "not slow"

test-full: .venv/dev.stamp
	$(BIN)/pytest -n auto --maxprocesses 4 --dist worksteal

lint: .venv/dev.stamp
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmarks: .venv/dev.stamp
	for name in $(BENCHMARKS); do $(BIN)/python experiments/benchmarks/$$name.py || exit; done

reports: .venv/run.stamp
	$(BIN)/python experiments/demo_report.py
	$(BIN)/emvb run experiments/studies/*.py --out reports

constraints: $(UV)
	$(UV) pip compile --quiet --upgrade --universal --all-extras --no-annotate --no-header \
		--python-version 3.12 pyproject.toml -o constraints.txt

$(UV):
	$(PYTHON) -m venv .venv-uv
	.venv-uv/bin/python -m pip install --quiet --disable-pip-version-check "uv>=0.8"

# uv finds a Python that is new enough, or fetches one if the system's is too old.
$(BIN)/python: | $(UV)
	$(UV) venv --quiet --clear --python ">=3.12" .venv

.venv/run.stamp: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) -e .
	$(BIN)/python -m compileall -q emvb
	touch $@

.venv/dev.stamp: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) -e ".[dev]"
	$(BIN)/python -m compileall -q emvb
	touch $@
