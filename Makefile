PYTHON ?= python3
BIN := .venv/bin
DGL2 := .venv-dgl2

.PHONY: api demo test lint test-dgl2 benchmark

.venv/installed: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet -c constraints.txt -e ".[dev]"
	touch $@

demo: .venv/installed
	$(BIN)/python examples/demo.py demo.png

test: .venv/installed
	$(BIN)/python -m pytest -n auto --dist loadgroup

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

api: .venv/installed
	$(BIN)/python docs/build_api.py

benchmark: .venv/installed
	$(BIN)/python -m benchmarks $(ARGS)

# DGL 2.x has no wheel that imports, so it comes from conda-forge, with the torch it was built for.
# It needs a torchdata that still has datapipes.
$(DGL2)/installed: pyproject.toml
	micromamba create -y -q -p ./$(DGL2) -c conda-forge python=3.11 dgl=2.3.0 "pytorch=2.3.1=cpu*" pip
	$(DGL2)/bin/python -m pip install --quiet -e ".[pyg,chem]" "torchdata==0.7.1" dgllife hypothesis pytest pytest-xdist
	touch $@

test-dgl2: $(DGL2)/installed
	$(DGL2)/bin/python -m pytest -n auto tests/test_masks_dgl.py tests/test_dgl_reducers.py tests/test_backends_agree.py tests/test_local_changes.py
