PYTHON ?= python3
BIN := .venv/bin

.PHONY: run test lint gpu

run: .venv/.app
	$(BIN)/python app.py

test: .venv/.tools lint
	@command -v chromium chromium-browser google-chrome >/dev/null || $(BIN)/playwright install chromium
	$(BIN)/pytest -n auto --maxprocesses 4 --dist loadgroup $(ARGS)

gpu: .venv/.app
	$(BIN)/python -m benchmarks.gpu -o gpu-report $(ARGS)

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

node_modules/.tools: package.json package-lock.json
	npm ci --no-audit --no-fund
	touch $@
