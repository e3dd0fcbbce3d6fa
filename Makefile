PYTHON ?= python3
SHELL := bash
export PATH := $(CURDIR)/.venv/bin:$(PATH):$(CURDIR)/.tools/bin
BIN := .venv/bin
CHART := deploy/helm/mmstitch
FROM_SOURCE := PYTHONPATH=src:cli:connector:encoder_svc$${PYTHONPATH:+:$$PYTHONPATH} $(PYTHON)

.PHONY: install any-torch demo test test-system test-deploy test-clients test-real-sizes test-vllm test-gpu lint format proto docs freeze lock
.PHONY: bench bench-cpu bench-gpu bench-warm bench-limits bench-overload bench-streams bench-memory soak faults

install: .venv/installed

.venv/installed: pyproject.toml requirements-dev.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -r requirements-dev.in -c requirements-dev.txt --editable '.[all]'
	touch $@

# A GPU machine may have no network, so a Python that has torch is used as it is.
any-torch:
	@$(PYTHON) -c 'import torch' 2>/dev/null || $(MAKE) install

# A leading dash: without that program, the demo uses memory alone and its tests skip.
demo: install
	-scripts/ensure-tool redis-server
	$(BIN)/python examples/demo.py

# These start the commands and services as processes, or wait for timeouts, which takes seconds.
SYSTEM_TESTS := tests/system tests/guard tests/cli tests/warm/test_command.py \
  tests/release/test_upgrade.py tests/release/test_faxes.py tests/cache/test_store.py
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile

test: install
	-scripts/ensure-tool redis-server
	-scripts/ensure-tool grpcurl
	$(PYTEST) $(addprefix --ignore ,$(SYSTEM_TESTS))

test-system: install
	-for tool in redis-server grpcurl minio; do scripts/ensure-tool $$tool; done
	$(PYTEST) $(SYSTEM_TESTS)

test-deploy: install
	-for tool in redis-server minio kubectl kube-apiserver etcd promtool prometheus helm \
	  actionlint shellcheck; do scripts/ensure-tool $$tool; done
	OMP_NUM_THREADS=1 $(BIN)/pytest -m 'deploy or install' --numprocesses 2 --dist loadgroup \
	  tests/deploy tests/system/test_install.py

test-clients: install
	-for tool in buf go protoc-gen-go-grpc; do scripts/ensure-tool $$tool; done
	OMP_NUM_THREADS=1 $(BIN)/pytest -m clients tests/system/test_clients.py

test-real-sizes: install
	$(BIN)/pytest -m real_sizes

# VLLM is the command that starts a server, without the model.
VLLM ?= vllm serve
test-vllm: install
	scripts/ensure-tool redis-server
	scripts/ensure-tool kubectl
	scripts/ensure-tool helm
	VLLM_COMMAND='$(VLLM)' $(BIN)/pytest -m vllm tests/vllm tests/deploy

test-gpu: any-torch
	$(FROM_SOURCE) -m pytest --confcutdir tests/gpu tests/gpu $(ARGS)

lint: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports
	scripts/ensure-tool buf
	buf lint && buf format --diff --exit-code
	buf breaking --against proto/released.binpb
	scripts/generate-stubs --check
	$(BIN)/python scripts/settings_reference.py | diff docs/settings.md -
	$(BIN)/python scripts/values_schema.py | diff $(CHART)/values.schema.json -

format: install
	$(BIN)/ruff format
	$(BIN)/ruff check --fix

proto: install
	scripts/generate-stubs

docs: install
	$(BIN)/python scripts/settings_reference.py > docs/settings.md
	$(BIN)/python scripts/values_schema.py > $(CHART)/values.schema.json

# Adds what is new to the record of released names. It first checks that none has gone.
freeze: lint
	$(BIN)/pytest tests/release/test_released_names.py
	buf build --exclude-source-info --output proto/released.binpb
	$(BIN)/python -m tests.support.interface > tests/data/released/names.txt

lock:
	scripts/lock

bench: install
	-scripts/ensure-tool redis-server
	VLLM_COMMAND='$(VLLM)' $(BIN)/python -m bench $(ARGS)

bench-cpu: install
	-scripts/ensure-tool redis-server
	$(BIN)/python -m bench encoding slow_tower $(ARGS)

bench-gpu: any-torch
	$(FROM_SOURCE) -m bench.gpu $(ARGS)

bench-warm: install
	scripts/ensure-tool redis-server
	$(BIN)/python -m bench.warm $(ARGS)

bench-limits: install
	$(BIN)/python -m bench.limits

bench-overload: install
	scripts/ensure-tool redis-server
	$(BIN)/python -m bench.overload

bench-streams: install
	scripts/ensure-tool redis-server
	$(BIN)/python -m bench.streams $(ARGS)

bench-memory: install
	$(BIN)/python -m bench.memory

faults: install
	scripts/ensure-tool redis-server
	$(BIN)/python -m bench.faults $(ARGS)

soak: install
	scripts/ensure-tool redis-server
	$(BIN)/python -m bench.soak
