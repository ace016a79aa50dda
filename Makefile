PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
FOLDERS := cli components contract launcher pipelines storage trainer

export AWS_EC2_METADATA_DISABLED := true

.PHONY: demo test lint format yaml clean

demo: $(VENV)/.local  ## Train, evaluate and export Fashion-MNIST on this computer.
	$(BIN)/kfp-trainjob run classifier

test: $(VENV)/.dev  ## Install the test servers and run the tests. ARGS goes to pytest.
	$(BIN)/python tests/testbed/install.py
	$(BIN)/pytest $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-logo
	@# The root is the package, and mypy takes a package's name from its folder.
	link=$$(mktemp -d) && trap 'rm -r "$$link"' EXIT && ln -s "$(CURDIR)" "$$link/kfp_trainjob" && \
	cd "$$link" && "$(abspath $(BIN))/mypy" --config-file "$(CURDIR)/pyproject.toml" \
		--cache-dir "$(CURDIR)/.mypy_cache" $(FOLDERS:%=-p kfp_trainjob.%)

format: $(VENV)/.dev
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

yaml: $(VENV)/.dev  ## Compile the committed component and pipeline YAML again.
	$(BIN)/python scripts/compile_yaml.py

clean:
	rm -rf $(VENV) .cache build dist *.egg-info

$(BIN)/python:
	$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 10) and "Python 3.10 or later is needed: set PYTHON.")'
	$(PYTHON) -m venv $(VENV)

$(VENV)/.local: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[local]'
	touch $@

$(VENV)/.dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[local,dev]'
	touch $@ $(VENV)/.local
