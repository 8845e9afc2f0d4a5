PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/requirements.done $(if $(TORCH),.venv/requirements-torch.done)

NEWER := $(if $(NEWER_PYTHON),.venv/newer/done)

.PHONY: demo test lint

demo: .venv/demo.done
	@$(BIN)/autotune demo

test: $(INSTALLED) $(NEWER)
	$(BIN)/python -m compileall -q autotune  # or else each of the tests' many processes compiles it anew
	OMP_NUM_THREADS=1 $(BIN)/pytest -n 4 --dist worksteal

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/demo.done: requirements.txt pyproject.toml | $(BIN)/python
	@echo "Installing autotune, with JAX and TensorFlow for the check across frameworks."
	@$(BIN)/python -m pip install --quiet -c requirements.txt -e '.[jax,tensorflow]'
	@touch $@

.venv/newer/done: requirements.txt
	$(NEWER_PYTHON) -m venv .venv/newer
	.venv/newer/bin/python -m pip install --quiet -c requirements.txt jax cloudpickle
	touch $@

.venv/%.done: %.txt pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet -r $<
	$(BIN)/python -m pip install --quiet --no-deps --no-build-isolation -e .
	touch $@
