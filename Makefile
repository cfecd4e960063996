PYTHON ?= python3
BIN := .venv/bin
STUBS ?= src
DOCKER ?= docker
DEVICE ?= cuda
images = $(PYTHON) scripts/images.py $(1) --docker="$(DOCKER)" --tag="$(TAG)" --build-args="$(BUILD_ARGS)"
# A path in ARGS replaces the target's own folders. They run in the order given: put the slowest
# first, so that short files keep both processes busy at the end.
pytest = $(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder -o testpaths='$(1)' $(ARGS)
export PATH := $(CURDIR)/$(BIN):$(PATH):$(CURDIR)/.tools/bin

# The tests start hundreds of processes, and each would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run test test-unit test-toolchain test-cluster lint stubs reference images install-local constraints

run: .venv/ready ## Start a local cluster, stream a sample answer, and keep serving
	-@SUDO=false scripts/install-tools redis-server
	@exec $(BIN)/splitserve up --sample $(ARGS)

test: .venv/ready ## Run every test that needs no Kubernetes tools; those for a GPU skip without one
	@scripts/install-tools redis-server
	$(call pytest,tests/gpu tests/system tests/component tests/unit)

test-unit: .venv/ready ## Run the fast tests
	$(call pytest,tests/unit)

test-toolchain: .venv/ready ## Run the tests that need Helm, Kubernetes, Prometheus or grpcurl
	@scripts/install-tools redis-server grpcurl helm etcd kube-apiserver promtool
	$(call pytest,tests/toolchain)

test-cluster: .venv/ready ## Build the images and test them on real pods; it needs root, or it skips
	scripts/in-cluster pytest -o testpaths=tests/cluster $(ARGS)

lint: .venv/ready ## Check style, types, import rules, the protos, and what is generated
	@scripts/install-tools buf
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p splitserve -p benchmarks
	$(BIN)/mypy deploy/*.py scripts/*.py
	$(BIN)/lint-imports
	$(BIN)/python scripts/reference.py --check
	env buf lint
	fresh=$$(mktemp -d) && trap 'rm -r "$$fresh"' EXIT && $(MAKE) -s stubs STUBS="$$fresh" && \
		diff -r -x __pycache__ -x __init__.py "$$fresh/splitserve/v1" src/splitserve/v1

stubs: .venv/ready ## Generate the gRPC stubs from proto/
	$(BIN)/python -m grpc_tools.protoc -I proto --python_out=$(STUBS) --grpc_python_out=$(STUBS) \
		--mypy_out=quiet:$(STUBS) --mypy_grpc_out=quiet:$(STUBS) proto/splitserve/v1/*.proto

reference: .venv/ready ## Generate docs/reference and the chart's schema from the code
	$(BIN)/python scripts/reference.py

images: ## Build and push $(IMAGE)-router and $(IMAGE)-worker; DEVICE=cpu leaves CUDA out
	@$(call images,push) --repository="$(IMAGE)" --device="$(DEVICE)"

install-local: ## Build the CPU images, and install the chart in the current kind or minikube cluster
	@$(call images,install-local) --helm-args="$(ARGS)"

constraints: ## Pin what .venv holds now
	$(BIN)/pip freeze --exclude-editable | sed 's/+cpu$$//' > constraints.txt

.venv/ready: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("splitserve needs Python 3.11 or newer: set PYTHON")'
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet 'pip>=25.1'
	$(BIN)/pip install -c constraints.txt --editable . --group dev
	touch $@
