PYTHON ?= python3
BIN := .venv/bin
PROTOS := $(shell find protos -name '*.proto' | sort)
OUT ?= protos
# Many tests spend their time waiting for real brokers.
PARALLEL ?= --numprocesses 3 --dist loadfile --no-loadscope-reorder

.PHONY: run test test-compiled test-lowest fuzz bench bench-report simulate chaos test-interop interop-tools system-packages
.PHONY: test-slow test-grpc lint generate generate-kafka check-generated record-api clean

# .venv follows the checkout and is never compiled. INSTALLED holds a wheel of it, compiled wherever that is possible.
INSTALLED := build/env
PACKAGED := $(shell find broker client coordinator protos -type f -not -name '*.pyc') hatch_build.py pyproject.toml
PIP_INSTALL := -m pip install --quiet --disable-pip-version-check
TEST_PACKAGES := hypothesis kafka-python lz4 pytest pytest-timeout pytest-xdist python-snappy

run: $(INSTALLED)/install.stamp
	@exec $(INSTALLED)/bin/skidway dev --brokers 3 $(ARGS)

test: .venv/dev.stamp
	$(BIN)/pytest $(PARALLEL) -m 'not slow'

test-slow: .venv/dev.stamp
	$(BIN)/pytest $(PARALLEL) -m slow

# The fixtures open the direct port, and everything must also work without it.
test-grpc: .venv/dev.stamp
	SKIDWAY_TESTING_DIRECT=0 $(BIN)/pytest $(PARALLEL) tests/chaos/test_chaos.py tests/integration/client \
		tests/integration/security/test_client.py tests/integration/security/test_rotation.py \
		tests/integration/security/test_certificate_chains.py tests/integration/security/test_audit.py

# One seed, or FIRST:END. To see a seed unfold: make simulate SEEDS=17 ARGS=--trace
SEEDS ?= 0:5000
simulate: .venv/dev.stamp
	$(BIN)/python -m tests.simulation $(SEEDS) $(ARGS)

# At least 15 minutes and 100 faults. Network faults need root, iproute2 and nftables. Try: make chaos ARGS=--help
chaos: .venv/dev.stamp
	$(BIN)/python -m tests.chaos.run $(ARGS)

# Needs Go, Node, Java and Maven. As root it takes kcat, Chromium, nftables and promtool from apt, and with micromamba
# it takes grpcurl, actionlint, SeaweedFS and Kubernetes from conda-forge. Kafka's jars go to ~/.cache/skidway-tests.
# Go compiles without optimising, which a first build would spend most of its time on.
INTEROP := test-interop interop-tools
$(INTEROP): export PATH := $(CURDIR)/$(BIN):$(PATH):$(CURDIR)/build/tools/bin
$(INTEROP): export GOFLAGS := $(GOFLAGS) -buildvcs=false '-gcflags=all=-N -l -dwarf=false' -tags=grpcnotrace
$(INTEROP): export CGO_ENABLED := 0

test-interop: interop-tools
	$(BIN)/pytest $(PARALLEL) tests/interop

interop-tools: .venv/dev.stamp system-packages
	test -x build/tools/bin/weed || ! command -v micromamba || micromamba create --quiet --yes \
		--prefix $(CURDIR)/build/tools --channel conda-forge grpcurl kubernetes-server kubernetes-client etcd docker-compose actionlint \
		seaweedfs
	@# Only unpacked, since installing Debian's package would start a Prometheus server.
	command -v promtool || [ "$$(id -u)" != 0 ] || { mkdir -p build/tools/bin && cd build/tools && apt-get update -qq && \
		apt-get download -qq prometheus && dpkg --extract prometheus_*.deb prometheus && mv prometheus/usr/bin/promtool bin; }
	command -v grpcurl || GOBIN=$(CURDIR)/build/tools/bin go install github.com/fullstorydev/grpcurl/cmd/grpcurl@v1.9.3
	cd examples/node && npm install --silent --no-audit --no-fund
	cd examples/go && go build tool && buf generate && go build

system-packages:
	command -v kcat && command -v chromium && command -v nft && command -v ip || [ "$$(id -u)" != 0 ] || \
		{ apt-get update -qq && apt-get install -qq --yes --no-install-recommends kcat chromium nftables iproute2 >/dev/null; }

test-compiled: $(INSTALLED)/compiled.stamp
	$(INSTALLED)/bin/pytest $(PARALLEL) tests/installed tests/kernel tests/unit/wire tests/unit/client \
		tests/integration/client/producer tests/integration/client/consumer

# The kernel's tests on many more seeds, under AddressSanitizer and UndefinedBehaviorSanitizer. Needs gcc on Linux.
FUZZED := build/fuzz
FUZZ_SEEDS ?= 0:100000
SANITIZE := -fsanitize=address,undefined -fno-sanitize-recover=all

fuzz:
	test -d $(FUZZED) || $(PYTHON) -m venv $(FUZZED)
	SKIDWAY_COMPILE=1 CC=gcc CFLAGS='-O1 -g -fno-wrapv $(SANITIZE)' LDFLAGS='$(SANITIZE)' \
		$(FUZZED)/bin/python $(PIP_INSTALL) '.[arrow]' pytest pytest-timeout
	LD_PRELOAD="$$(gcc -print-file-name=libasan.so) $$(gcc -print-file-name=libstdc++.so)" ASAN_OPTIONS=detect_leaks=0 \
		PYTHONMALLOC=malloc SKIDWAY_KERNEL_SEEDS=$(FUZZ_SEEDS) $(FUZZED)/bin/pytest --capture=sys --timeout=0 tests/kernel

# Every dependency at the oldest release that pyproject.toml allows. Those have wheels for Python 3.11.
LOWEST := build/lowest
FLOORS := import tomllib; project = tomllib.load(open("pyproject.toml", "rb"))["project"]; \
	print("\n".join(project["dependencies"]).replace(">=", "=="))

test-lowest:
	test -d $(LOWEST) || $(PYTHON) -m venv $(LOWEST)
	$(PYTHON) -c '$(FLOORS)' > $(LOWEST)/floors.txt
	SKIDWAY_COMPILE=0 $(LOWEST)/bin/python $(PIP_INSTALL) --requirement $(LOWEST)/floors.txt . $(TEST_PACKAGES) \
		aiokafka confluent-kafka pyarrow
	$(LOWEST)/bin/pytest $(PARALLEL) -m 'not slow' \
		tests/integration/security tests/integration/console tests/integration/cli \
		tests/integration/broker/test_grpc_api.py tests/integration/client/connection/test_failover.py \
		tests/unit/wire tests/unit/security tests/unit/cli tests/unit/commands

# See docs/performance.md. The page is rewritten even if some measurement failed.
bench: $(INSTALLED)/compiled.stamp
	$(INSTALLED)/bin/python -m tests.bench $(ARGS); status=$$?; \
		$(if $(filter --quick --help --results%,$(ARGS)),,$(PYTHON) -m tests.bench.report;) exit $$status

bench-report:
	$(PYTHON) -m tests.bench.report

$(INSTALLED)/install.stamp: $(PACKAGED)
	@echo "Installing Skidway in $(INSTALLED). That takes about half a minute."
	@test -x $(INSTALLED)/bin/pip || $(PYTHON) -m venv $(INSTALLED)
	@$(INSTALLED)/bin/python $(PIP_INSTALL) .
	@touch $@

$(INSTALLED)/compiled.stamp: $(PACKAGED)
	test -x $(INSTALLED)/bin/pip || $(PYTHON) -m venv $(INSTALLED)
	SKIDWAY_COMPILE=1 $(INSTALLED)/bin/python $(PIP_INSTALL) '.[arrow,bench]' $(TEST_PACKAGES) duckdb polars
	@touch $@ $(INSTALLED)/install.stamp

lint: .venv/dev.stamp check-generated
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/buf lint protos
	$(BIN)/buf breaking protos --against tests/released_api.binpb

# After adding to the protos, so that the additions are guarded too.
record-api: lint
	$(BIN)/buf build protos --exclude-source-info --output tests/released_api.binpb

# Generated code refuses a protobuf or grpcio older than its generator, so the generator is as old as the floors in
# pyproject.toml, and is kept apart from .venv. It has wheels up to Python 3.12: on a later one, set PROTOC_PYTHON.
PROTOC_VERSION := 1.62.3
PROTOC_PYTHON ?= $(BIN)/python
PROTOC_HOME := build/protoc-$(PROTOC_VERSION)
PROTOC := PATH="$(CURDIR)/$(BIN):$$PATH" PYTHONPATH=$(PROTOC_HOME) $(PROTOC_PYTHON) -m grpc_tools.protoc -Iprotos

generate: .venv/dev.stamp $(PROTOC_HOME)/install.stamp
	$(PROTOC) --python_out=$(OUT) --mypy_out=quiet:$(OUT) $(PROTOS)
	$(PROTOC) --grpc_python_out=$(OUT) --mypy_grpc_out=quiet:$(OUT) $(shell grep -l '^service ' $(PROTOS))

# After a change to protos/kafka_schemas. The first run needs Java and Maven, to fetch Kafka's jars.
generate-kafka: .venv/dev.stamp
	$(BIN)/python protos/kafka_schemas/generate.py \
		"$$($(BIN)/python -c 'from tests.interop.kafka.apache import jars; print(jars())')" protos/skidway/wire/kafka/messages

$(PROTOC_HOME)/install.stamp: | .venv/dev.stamp
	$(PROTOC_PYTHON) $(PIP_INSTALL) --upgrade --no-deps --target $(PROTOC_HOME) grpcio-tools==$(PROTOC_VERSION)
	@touch $@

check-generated: .venv/dev.stamp
	rm -rf build/generated && mkdir -p build/generated
	$(MAKE) --no-print-directory -s generate OUT=build/generated
	@cd build/generated && for file in $$(find . -type f); do \
		cmp -s $$file ../../protos/$$file || { echo "protos/$$file is out of date: run make generate"; exit 1; }; \
	done

clean:
	rm -rf .venv build dist

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/dev.stamp: pyproject.toml | $(BIN)/python
	$(BIN)/python $(PIP_INSTALL) --editable '.[dev]'
	@touch $@
