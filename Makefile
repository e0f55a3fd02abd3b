PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt
EXTRAS := '.[hf,semantic,serve,postgres,otel,plot]'
# Benchmarks that need a model or a separate virtual environment have their own targets.
BENCHMARKS ?= count sizes fit documents shortening tools recall lore streams stats dashboard quotas proxy

.PHONY: demo test check e2e bench peers answers pins

demo: .venv/core  ## Fit an oversized request and print the report
	@$(BIN)/windowfit fit examples/request.json --documents examples/helpdesk-documents.jsonl --max-input 1000 >/dev/null

test: .venv/dev  ## Run the tests that need only Python
	$(BIN)/pytest -q

check: .venv/dev  ## Check style, types and import layers
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

e2e: .venv/e2e  ## Run the tests against llama.cpp, PostgreSQL and Chromium
	PYTHON=$(BIN)/python e2e/setup
	$(BIN)/pytest -q e2e

bench: .venv/bench  ## Run all benchmarks, or only BENCHMARKS="fit lore"
	$(if $(filter proxy,$(BENCHMARKS)),PYTHON=$(BIN)/python e2e/setup litellm)
	$(if $(filter quotas,$(BENCHMARKS)),PYTHON=$(BIN)/python e2e/setup postgres)
	@set -e; for name in $(BENCHMARKS); do echo "== $$name"; $(BIN)/python benchmarks/$$name.py; done

peers: .cache/peers/ready  ## Compare windowfit with other libraries, or only in PARTS="speed proxy". Needs WINDOWFIT_DATA
	PYTHONPATH=benchmarks $(<D)/bin/python -m peers $(PARTS)

answers: .cache/answers/ready  ## Measure small models' accuracy on fitted prompts. Needs WINDOWFIT_DATA
	PYTHONPATH=benchmarks $(<D)/bin/python -m answers google/flan-t5-base large-results small-results chats
	PYTHONPATH=benchmarks $(<D)/bin/python -m answers google/flan-t5-small documents
	PYTHONPATH=benchmarks $(<D)/bin/python -m answers distilbert/distilbert-base-cased-distilled-squad documents

pins:  ## Pin the newest versions that pyproject.toml allows
	rm -rf .cache/pins && $(PYTHON) -m venv .cache/pins && .cache/pins/bin/pip install --quiet --upgrade pip
	.cache/pins/bin/pip install --quiet --editable $(EXTRAS) --group dev --group e2e --group bench
	.cache/pins/bin/pip freeze --exclude-editable >constraints.txt

.venv/pip:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet 'pip>=25.1'
	@touch $@

.venv/core: .venv/pip pyproject.toml constraints.txt
	$(INSTALL) --editable .
	@touch $@

.venv/dev: .venv/core
	$(INSTALL) --editable $(EXTRAS) --group dev
	@touch $@

.venv/e2e .venv/bench: .venv/dev
	$(INSTALL) --group $(@F)
	@touch $@

.cache/peers/ready: PACKAGES = --editable '.[serve]' --requirement benchmarks/peers/requirements.txt
.cache/peers/ready: benchmarks/peers/requirements.txt
.cache/answers/ready: PACKAGES = --editable . 'httpcore2!=2.19.0' torch transformers rank_bm25
.cache/%/ready: pyproject.toml
	$(PYTHON) -m venv --clear $(@D)
	$(@D)/bin/pip install --quiet $(PACKAGES)
	@touch $@
