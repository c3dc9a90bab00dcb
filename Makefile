PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# The install links each file, and a folder's time changes when one is added to it.
SOURCES := cli configs configs/recipes core data data/prompts eval export models train
INSTALL := $(BIN)/python -m pip install --quiet --config-settings editable_mode=strict --editable

.PHONY: quickstart test lint install

quickstart: install  # takes overrides: make quickstart ARGS="drafter.method=medusa output=runs/medusa"
	@$(BIN)/drafthead run quickstart $(ARGS)

test: $(VENV)/dev-tools
	$(BIN)/python -m pytest $(ARGS)

lint: $(VENV)/dev-tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p drafthead

install: $(VENV)/drafthead

$(VENV)/torch:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or newer is needed: pass PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet 'pip>=23.1'
	sh scripts/install-torch.sh $(BIN)/python
	@touch $@

$(VENV)/drafthead: $(VENV)/torch pyproject.toml $(SOURCES)
	$(INSTALL) .
	@touch $@

$(VENV)/dev-tools: $(VENV)/torch pyproject.toml $(SOURCES)
	$(INSTALL) '.[dev]'
	@touch $@ $(VENV)/drafthead
