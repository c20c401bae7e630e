# Each target sets up what it needs. ARGS goes to its command: make demo ARGS="--workers 4"
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check -c constraints.txt
SYSTEM := sh scripts/system-packages.sh

.PHONY: help demo up test lint test-docker bench soak smoke-live docs constraints servers test-programs test-images

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "  make %-12s %s\n", $$1, $$2 }' Makefile

demo: $(VENV)/.run servers ## Run the cluster on a simulated venue
	@exec $(BIN)/polybus up --demo $(ARGS)

up: $(VENV)/.run servers ## Run the cluster on Polymarket
	@exec $(BIN)/polybus up $(ARGS)

# By default xdist begins with the files that have most tests, which leaves all the slow ones for the end.
test: $(VENV)/.dev test-programs ## Run the tests; they need no Docker and no network
	$(BIN)/pytest --numprocesses 3 --dist loadfile --no-loadscope-reorder $(ARGS)

lint: $(VENV)/.dev ## Check style, types and layering
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test-docker: test-images ## Test the compose stack on a real Docker engine
	$(BIN)/pytest -m docker tests/docker $(ARGS)

bench: $(VENV)/.dev servers ## Measure speed and memory
	$(BIN)/python -m benchmarks $(ARGS)

soak: $(VENV)/.dev servers ## Run for 20 minutes under churn and faults
	$(BIN)/python -m tests.soak $(ARGS)

smoke-live: $(VENV)/.run servers ## Check five minutes of the feed from Polymarket
	@exec $(BIN)/polybus smoke $(ARGS)

docs: $(VENV)/.dev ## Generate the reference pages again, and build the manual as a site
	$(BIN)/python -m scripts.settings_reference
	$(BIN)/python -m scripts.commands_reference
	$(BIN)/python -m scripts.asyncapi
	$(BIN)/python -m scripts.python_reference
	$(BIN)/python -m scripts.manual_site

constraints: ## Pin the dependencies again; needs uv
	uv pip compile --quiet --universal --all-extras --python-version 3.11 --no-header --no-annotate \
		-o constraints.txt pyproject.toml $(ARGS)

servers:
	@$(SYSTEM) nats-server redis-server

test-programs:
	@$(SYSTEM) nats-server redis-server chromium prometheus prometheus-alertmanager

test-images: $(VENV)/.dev test-programs
	@$(SYSTEM) mmdebstrap
	$(BIN)/python -m tests.docker.images

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' \
		|| { echo "polybus needs Python 3.11 or newer. Name one: make $(MAKECMDGOALS) PYTHON=python3.12" >&2; exit 1; }
	@$(PYTHON) -c 'import ensurepip' 2>/dev/null \
		|| $(SYSTEM) "$$($(PYTHON) -c 'import sys; print("python3.%d-venv" % sys.version_info[1])')"
	$(PYTHON) -m venv $(VENV)

$(VENV)/.run: pyproject.toml constraints.txt | $(BIN)/pip
	$(PIP) -e '.[parquet]'
	@touch $@

$(VENV)/.dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(PIP) -e '.[dev]'
	@touch $@ $(VENV)/.run
