PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin

.PHONY: demo test gpu-check

# Train a digit classifier. For example: make demo ARGS="--data mnist.npz --backend cupy"
demo: $(VENV)/has-sklearn,plot
	$(BIN)/python docs/examples/digits.py $(ARGS)

# Run the tests that need no GPU and no download.
test: $(VENV)/has-test
	$(BIN)/python -m pytest -n auto -m "not cuda_offline and not gpu and not pretrained and not install" $(ARGS)

# Check and time the GPU backend. It installs nothing, since GPU hosts are often offline.
gpu-check:
	PYTHONPATH=".:backends$${PYTHONPATH:+:$$PYTHONPATH}" \
		$(PYTHON) -m tests.nnx_cupy.gpu_check $(PARTS) $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# Depend on $(VENV)/has-EXTRAS to get nnx installed with those extras.
$(VENV)/has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --disable-pip-version-check --editable ".[$*]"
	touch $@

.PHONY: bench bench-survey bench-report

# Time nnx against its peers. For example: make bench SUITES="training startup" ARGS="-k mnist"
SUITES = peak matmul training startup features scaling estimators grid_search prediction ranks busy
bench: $(VENV)/has-bench
	$(BIN)/python -m benchmarks $(SUITES) $(ARGS)

# Time every interface on random shapes, worst first. For example: make bench-survey ARGS="--seed 7"
bench-survey: $(VENV)/has-bench
	$(BIN)/python -m benchmarks survey $(ARGS)

# Write the saved results into docs/performance.md and its plot.
bench-report: $(VENV)/has-bench
	$(BIN)/python -m benchmarks report $(ARGS)
