PYTHON ?= python3
BIN := .venv/bin
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -n auto --maxprocesses 8 --dist worksteal
DEMO_MODEL := HuggingFaceTB/SmolLM2-135M-Instruct

# A strict editable install links each file, which mypy needs. A folder's time changes when it gains or loses one.
SOURCE_FOLDERS := $(shell find interface artifacts compiler passes plugins runtime -type d -not -name __pycache__)

# The tests start many processes. Without cached bytecode, each would compile torch's source again.
export PYTHONPYCACHEPREFIX := $(CURDIR)/.venv/bytecode
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-models test-clients test-cluster lint clean

demo: .venv/linked
	$(BIN)/lmkiln compile $(DEMO_MODEL) -o demo --quant awq
	$(BIN)/lmkiln run demo "What is the capital of France?"

test: .venv/linked
	$(PYTEST) -m "not real_model and not clients and not cluster"

test-models: .venv/linked .venv/photographs
	PYTHONPATH=$(CURDIR)/.venv/photographs$${PYTHONPATH:+:$$PYTHONPATH} $(PYTEST) -m real_model

test-clients: .venv/linked .venv/clients
	PYTHONPATH=$(CURDIR)/.venv/clients$${PYTHONPATH:+:$$PYTHONPATH} $(BIN)/pytest tests/clients

test-cluster: .venv/linked
	OMP_NUM_THREADS=1 $(BIN)/pytest -m cluster tests/runtime/fleet

lint: .venv/linked
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p lmkiln

clean:
	rm -rf .venv build demo *.egg-info

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile -c constraints.txt setuptools -e '.[dev]'
	touch $@

.venv/linked: .venv/installed $(SOURCE_FOLDERS)
	$(BIN)/pip install --quiet --no-deps --no-build-isolation -e . --config-settings editable_mode=strict
	touch $@

.venv/clients: tests/clients/requirements.txt .venv/installed
	rm -rf $@
	$(BIN)/pip install --quiet --no-compile -c constraints.txt --target $@ -r $<

# Never imported: its wheel holds some photographs that are free to use.
.venv/photographs: .venv/installed
	rm -rf $@
	$(BIN)/pip install --quiet --no-compile --no-deps --target $@ scikit-image
