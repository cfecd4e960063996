PYTHON ?= python3
BIN := .venv/bin
STUBS ?= src
export PATH := $(CURDIR)/$(BIN):$(PATH):$(CURDIR)/.tools/bin

.PHONY: run test lint stubs constraints

run: .venv/ready ## Start a local cluster, stream a sample answer, and keep serving
	-@SUDO=false scripts/install-tools redis-server
	@exec $(BIN)/splitserve up --sample $(ARGS)

test: .venv/ready ## Run the tests
	@scripts/install-tools redis-server
	-@scripts/install-tools grpcurl
	$(BIN)/pytest -n 2 --dist loadfile $(ARGS)

lint: .venv/ready ## Check style, types, import rules, the protos and their stubs
	@scripts/install-tools buf
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p splitserve
	$(BIN)/lint-imports
	env buf lint
	fresh=$$(mktemp -d) && trap 'rm -r "$$fresh"' EXIT && $(MAKE) -s stubs STUBS="$$fresh" && \
		diff -r -x __pycache__ -x __init__.py "$$fresh/splitserve/v1" src/splitserve/v1

stubs: .venv/ready ## Generate the gRPC stubs from proto/
	$(BIN)/python -m grpc_tools.protoc -I proto --python_out=$(STUBS) --grpc_python_out=$(STUBS) \
		--mypy_out=quiet:$(STUBS) --mypy_grpc_out=quiet:$(STUBS) proto/splitserve/v1/*.proto

constraints: ## Pin what .venv holds now
	$(BIN)/pip freeze --exclude-editable | sed 's/+cpu$$//' > constraints.txt

.venv/ready: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("splitserve needs Python 3.11 or newer: set PYTHON")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet 'pip>=25.1'
	$(BIN)/pip install -c constraints.txt --editable . --group dev
	touch $@
