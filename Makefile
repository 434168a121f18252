PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/pytest -n auto --maxprocesses 4 --dist loadgroup

.PHONY: run test test-system test-simulated test-all browser gpu lint

run: .venv/.app
	$(BIN)/python app.py

test: lint browser
	$(PYTEST) $(ARGS)

test-system: browser
	$(PYTEST) -m 'system and not slow' $(ARGS)

test-simulated: browser
	PYTHONPATH=$(CURDIR)/tests/simulator $(PYTEST) tests/simulated $(ARGS)

test-all: lint browser .venv/.integrations
	$(PYTEST) -m '' $(ARGS)
	$(if $(ARGS),,$(MAKE) test-simulated ARGS="-m ''")

browser: .venv/.tools
	@command -v chromium chromium-browser google-chrome >/dev/null || $(BIN)/playwright install chromium

gpu: .venv/.app
	$(BIN)/packing-lab gpu $(ARGS)

lint: .venv/.tools node_modules/.tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	npm run --silent lint

.venv/.app: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -c constraints.txt -e .
	touch $@

.venv/.tools: .venv/.app
	$(BIN)/pip install -c constraints.txt -e '.[test]'
	touch $@

.venv/.integrations: .venv/.tools
	DS_BUILD_OPS=0 $(BIN)/pip install -c constraints.txt -e '.[integrations]'
	touch $@

node_modules/.tools: package.json package-lock.json
	npm ci --no-audit --no-fund
	touch $@
