PYTHON ?= python3
BIN := .venv/bin
STUBS ?= src
DOCKER ?= docker
TAG ?= $(shell sed -n 's/^appVersion: //p' deploy/helm/Chart.yaml)
export PATH := $(CURDIR)/$(BIN):$(PATH):$(CURDIR)/.tools/bin

.PHONY: run test lint stubs schema images constraints

run: .venv/ready ## Start a local cluster, stream a sample answer, and keep serving
	-@SUDO=false scripts/install-tools redis-server
	@exec $(BIN)/splitserve up --sample $(ARGS)

test: .venv/ready ## Run the tests
	@scripts/install-tools redis-server
	-@SUDO=false scripts/install-tools grpcurl helm etcd kube-apiserver promtool
	$(BIN)/pytest -n 2 --dist loadfile $(ARGS)

lint: .venv/ready ## Check style, types, import rules, the protos and their stubs
	@scripts/install-tools buf
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p splitserve -p benchmarks
	$(BIN)/mypy deploy/*.py
	$(BIN)/lint-imports
	env buf lint
	fresh=$$(mktemp -d) && trap 'rm -r "$$fresh"' EXIT && $(MAKE) -s stubs STUBS="$$fresh" && \
		diff -r -x __pycache__ -x __init__.py "$$fresh/splitserve/v1" src/splitserve/v1

stubs: .venv/ready ## Generate the gRPC stubs from proto/
	$(BIN)/python -m grpc_tools.protoc -I proto --python_out=$(STUBS) --grpc_python_out=$(STUBS) \
		--mypy_out=quiet:$(STUBS) --mypy_grpc_out=quiet:$(STUBS) proto/splitserve/v1/*.proto

schema: .venv/ready ## Generate the chart's schema from the typed configuration
	$(BIN)/python deploy/values_schema.py deploy/helm

images: ## Build and push $(IMAGE)-router and $(IMAGE)-worker
	@test -n "$(IMAGE)" || { echo "name the repository: make images IMAGE=REGISTRY/splitserve" >&2; exit 2; }
	set -e; for target in router worker; do \
		$(DOCKER) build --file deploy/Dockerfile --target $$target --tag "$(IMAGE)-$$target:$(TAG)" .; \
		$(DOCKER) push "$(IMAGE)-$$target:$(TAG)"; \
	done

constraints: ## Pin what .venv holds now
	$(BIN)/pip freeze --exclude-editable | sed 's/+cpu$$//' > constraints.txt

.venv/ready: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("splitserve needs Python 3.11 or newer: set PYTHON")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet 'pip>=25.1'
	$(BIN)/pip install -c constraints.txt --editable . --group dev
	touch $@
