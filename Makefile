# Every target sets up what it needs, in .venv.
PYTHON ?= python3
OLDEST_PYTHON ?= python3.10
NEWEST_PYTHON ?= python3.15
BIN := .venv/bin
# Many tests time real processes, which a busy host can spoil. Each test that needed another try is named at the end.
TWO_TRIES := --reruns 1 -raR
THREE_TRIES := --reruns 2 -raR
C_SOURCES := $(wildcard c_src/*.[ch] c_src/*/* shim/*/*.[ch] shim/opencl/proxy/*)

.PHONY: demo test test-cluster test-lowest test-newest wheel test-wheel lint clean

demo: .venv/.pocl
	@$(BIN)/python examples/demo.py

# Many tests mostly wait, so four workers pay even on two cores. They start hundreds of processes, each of which would
# compile the package anew where PYTHONDONTWRITEBYTECODE is set.
test: .venv/.dev
	$(BIN)/python -m compileall -q clfreq benchmarks
	$(BIN)/pytest -n 4 --dist worksteal -m 'not cluster and not alone' $(TWO_TRIES)
	$(BIN)/pytest -m 'not cluster and alone' $(THREE_TRIES)

test-cluster: .venv/.dev
	@tools/system-packages slurm-wlm munge openmpi-bin python3
	$(BIN)/pytest -m 'cluster and not alone' tests/cluster $(TWO_TRIES)
	$(BIN)/pytest -m 'cluster and alone' tests/cluster $(THREE_TRIES)

# Each in an environment and a copy of its own, since the extensions are built in place. TESTS may name some tests.
test-lowest: VERSIONS = $(OLDEST_PYTHON) lowest-direct
test-newest: VERSIONS = $(NEWEST_PYTHON) highest
test-lowest test-newest: .venv/.dev
	$(BIN)/python -m pip install --quiet uv
	tools/test-versions $(BIN)/uv $(VERSIONS) $(TESTS)

wheel: .venv/.dev
	tools/build-wheel $(BIN)/python

test-wheel: wheel
	@tools/system-packages pocl-opencl-icd
	$(BIN)/python tools/check_wheel.py dist/*.whl

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

clean:
	rm -rf .venv build dist *.egg-info clfreq/*/*.so

$(BIN)/python:
	$(PYTHON) -m venv .venv

# The PoCL wheel cannot compile for processors newer than itself. There, the system's PoCL stands in.
.venv/.pocl .venv/.dev: .venv/.%: pyproject.toml setup.py $(C_SOURCES) | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	@$(BIN)/python tools/can_build.py || tools/system-packages pocl-opencl-icd
	@touch $@
