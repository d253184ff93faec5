# Every target installs what it needs into .venv. That takes Python 3.11 or later and a C compiler.
PYTHON ?= python3
PORT ?= 8000
# The folder of public evaluation data; docs/benchmarks.md says what it holds.
DATA ?= $(LOWBIT_TEST_DATA)
# Further arguments for pytest or a benchmark.
ARGS ?=

BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet
SLOW := LOWBIT_TEST_DATA=$(DATA) $(BIN)/pytest -m slow $(ARGS)
BUILT_FROM := pyproject.toml service/lowbit/kernels/CMakeLists.txt $(shell find service/lowbit/kernels/native -type f)
MEASURE := --models build/models $(if $(DATA),--data $(DATA)) $(ARGS)

# The tests start hundreds of processes, each of which would otherwise compile its imports again.
unexport PYTHONDONTWRITEBYTECODE

.DEFAULT_GOAL := run
.PHONY: run install protos lint test test-slow test-postgres test-browser test-models test-install test-native \
	test-lowest test-deploy conformance soak accuracy bench-prepare bench bench-serving bench-grpc bench-overload bench-request-path clean

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: $(BUILT_FROM) | $(BIN)/python
	$(PIP) --editable . --editable clients/python
	@touch $@

.venv/installed-dev: $(BUILT_FROM) | $(BIN)/python
	CMAKE_ARGS=-DLOWBIT_WERROR=ON $(PIP) --editable '.[dev]' --editable clients/python
	@touch .venv/installed $@

install: .venv/installed

EMBEDDER := sentence-transformers/all-MiniLM-L6-v2

define CURL

Once the log says Ready, try this in another terminal, or open http://127.0.0.1:$(PORT)/

curl http://127.0.0.1:$(PORT)/v1/embeddings -d '{"input": "A man is playing the guitar."}'

endef
export CURL

run: models/conv-gelu.lowbit models/matmul-add.lowbit models/int4-linear.lowbit
	@test -e models/$(notdir $(EMBEDDER)).lowbit \
		|| $(BIN)/lowbit compile hf://$(EMBEDDER) -o models/$(notdir $(EMBEDDER)).lowbit \
		|| echo "Serving only the built-in examples, since $(EMBEDDER) could not be compiled."
	@test ! -e models/$(notdir $(EMBEDDER)).lowbit || echo "$$CURL"
	@exec $(BIN)/lowbit serve models --port $(PORT)

models/matmul-add.lowbit: SHAPE := --channels 1 --rows 2 --depth 2 --columns 2
models/%.lowbit: | .venv/installed
	$(BIN)/lowbit example $* $(SHAPE) -o $@

protos: .venv/installed-dev
	$(BIN)/python tests/api/grpc/descriptors.py

lint: .venv/installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

test: lint
	LOWBIT_TEST_DATA=$(DATA) $(BIN)/pytest --numprocesses 2 --dist loadfile $(ARGS)
	others=$$($(BIN)/python -c 'from lowbit.kernels.library import supported_isas as f; print(*f()[1:])') \
		&& for isa in $$others; do LOWBIT_ISA=$$isa $(BIN)/pytest --quiet tests/kernels || exit; done

# The slow suites. docs/architecture.md says what each needs and checks.
test-slow: .venv/installed-dev
	$(SLOW) tests/api tests/serving tests/workers tests/benchmarks

test-postgres test-browser test-install: test-%: .venv/installed-dev
	$(SLOW) tests/$*

test-models: .venv/installed-dev build/models/exported build/environments/libraries/installed
	LOWBIT_TEST_MODELS=build/models LOWBIT_TEST_LIBRARIES=build/environments/libraries $(SLOW) tests/models tests/docs

conformance soak: .venv/installed-dev
	$(SLOW) tests/$@

test-native: .venv/installed-dev
	test -d build/headers || micromamba create --yes --quiet --prefix "$(CURDIR)/build/headers" \
		--channel conda-forge 'onnxruntime-cpp=*=*cpu' simde
	LOWBIT_TEST_HEADERS=build/headers $(SLOW) tests/native

# The quick tests that need no further tools, on the lowest version of each dependency that we allow.
# huggingface-hub needs typer-slim, whose later versions would bring a later typer.
LOWEST := build/environments/lowest
LOWEST_TESTS ?= tests/api/http tests/api/test_access.py tests/bundle tests/cli tests/compiler tests/formats \
	tests/runtime tests/sdk tests/serving tests/workers
test-lowest: .venv/installed-dev
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(LOWEST)
	echo 'typer-slim>=0.19' | $(BIN)/uv pip compile --quiet --python $(LOWEST) --resolution lowest-direct \
		--only-binary :all: --extra grpc --extra postgres --extra tracing \
		pyproject.toml clients/python/pyproject.toml - > $(LOWEST)/pins.txt
	$(BIN)/uv pip install --quiet --python $(LOWEST) --requirement $(LOWEST)/pins.txt --editable . \
		--editable clients/python hypothesis jsonschema openai psutil pytest pytest-timeout 'tritonclient[http]'
	$(LOWEST)/bin/pytest -k 'not type_checker' $(LOWEST_TESTS) $(ARGS)

test-deploy: .venv/installed-dev
	tests/deploy/install-tools.sh build/deploy-tools
	LOWBIT_TEST_TOOLS=build/deploy-tools $(SLOW) tests/deploy

# Each peer, and PyTorch for the export, has an environment of its own.
build/environments/%/installed: benchmarks/requirements-%.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --requirement $<
	@touch $@

build/environments/libraries/installed: tests/models/requirements-libraries.txt $(BUILT_FROM)
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --editable '.[torch]' --requirement $<
	@touch $@

build/environments/llama.cpp/installed:
	micromamba create --yes --quiet --prefix "$(CURDIR)/$(@D)" --channel conda-forge 'llama.cpp=*=cpu*'
	@touch $@

build/models/exported: build/environments/export/installed
	build/environments/export/bin/python benchmarks/export_models.py $(@D)
	@touch $@

accuracy: .venv/installed-dev build/models/exported
	$(BIN)/python -m benchmarks.accuracy --write $(MEASURE)

ENGINES := $(BIN)/python -m benchmarks.engines --openvino-python build/environments/openvino/bin/python

bench-prepare: .venv/installed-dev build/models/exported build/environments/openvino/installed
	$(ENGINES) prepare $(MEASURE)

# Only figures that were scored on the public data go into the docs.
bench: bench-prepare
	$(ENGINES) time $(if $(DATA),--write) $(MEASURE)
	$(BIN)/python -m benchmarks.memory --write --models build/models

PEERS := kserve mlserver mosec infinity llama.cpp gguf

bench-serving: .venv/installed-dev build/models/exported $(PEERS:%=build/environments/%/installed)
	$(if $(DATA),$(BIN)/python -m benchmarks.text_serving --write --environments build/environments $(MEASURE))
	$(BIN)/python -m benchmarks.serving --write --environments build/environments $(MEASURE)
	$(BIN)/python -m benchmarks.scaling --write --models build/models

bench-grpc: .venv/installed-dev build/models/exported
	PYTHONPATH=tests $(BIN)/python -m benchmarks.protocols build/models/minilm.onnx $(ARGS)

bench-overload: .venv/installed-dev
	PYTHONPATH=tests $(BIN)/python -m benchmarks.overload $(ARGS)

bench-request-path: .venv/installed-dev
	$(BIN)/python -m benchmarks.request_path $(ARGS)

clean:
	rm -rf .venv build dist
