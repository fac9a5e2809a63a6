PYTHON ?= python3
BIN := .venv/bin
PROTOS := $(shell find protos -name '*.proto' | sort)
OUT ?= protos

.PHONY: run test lint generate check-generated clean

run: .venv/run.stamp
	@$(BIN)/skidway dev --brokers 3

test: .venv/dev.stamp
	$(BIN)/pytest

lint: .venv/dev.stamp check-generated
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/buf lint protos

generate: .venv/dev.stamp
	PATH="$(CURDIR)/$(BIN):$$PATH" $(BIN)/python -m grpc_tools.protoc -Iprotos \
		--python_out=$(OUT) --mypy_out=quiet:$(OUT) $(PROTOS)
	PATH="$(CURDIR)/$(BIN):$$PATH" $(BIN)/python -m grpc_tools.protoc -Iprotos \
		--grpc_python_out=$(OUT) --mypy_grpc_out=quiet:$(OUT) $(shell grep -l '^service ' $(PROTOS))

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

.venv/run.stamp: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --disable-pip-version-check --editable .
	@touch $@

.venv/dev.stamp: pyproject.toml | $(BIN)/python
	$(BIN)/pip install --quiet --disable-pip-version-check --editable '.[dev]'
	@touch $@ .venv/run.stamp
