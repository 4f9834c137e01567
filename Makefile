PYTHON ?= python3
TORCH = 2.13.0
MATRIX = 2.7.1 2.16.0
BIN = .venv/bin
JOBS ?= 2
TORCH_FACING = tests/_torch tests/kernels tests/values tests/ops tests/adapting tests/probes tests/rules tests/worker tests/commands tests/fixing tests/survey tests/pytest_plugin tests/test_api.py
KERNEL_LIBRARIES = cffi flydsl==0.5.0 ninetoothed==0.26.0 ninja numba tilelang==0.1.16 triton
ORDINARY = not libraries and not round_trip

.PHONY: demo test slow lint matrix libraries docs benchmarks compatibility

demo: .venv/ready
	mkdir -p build/demo && cp examples/softplus.py build/demo
	cd build/demo && ../../$(BIN)/compilecheck trace softplus.py:fn; test $$? -eq 1
	cd build/demo && ../../$(BIN)/compilecheck fix softplus.py:fn --write
	cd build/demo && ../../$(BIN)/compilecheck trace softplus.py:fn

test: .venv/ready
	$(BIN)/pytest -n $(JOBS) -m "$(ORDINARY) and not slow"

slow: .venv/ready
	$(BIN)/pytest -n $(JOBS) -m slow

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

matrix: $(MATRIX:%=.venv-torch-%/ready)
	set -e; for version in $(MATRIX); do .venv-torch-$$version/bin/pytest -n $(JOBS) -m "$(ORDINARY)" $(TORCH_FACING); done
	PATH="$$PATH:$(CURDIR)/$(BIN)" .venv-torch-2.7.1/bin/pytest -n $(JOBS) -m round_trip

# Apart from .venv, because having triton installed changes what torch does.
libraries: .venv-libraries/ready
	.venv-libraries/bin/pytest -n $(JOBS) -m libraries

docs: .venv/ready
	$(BIN)/python docs/write_rule_pages.py

benchmarks: .venv/ready .venv-libraries/ready .venv-torch-2.16.0/ready
	$(BIN)/python benchmarks/trace.py > reports/benchmarks.md
	$(BIN)/python benchmarks/audit.py > reports/audit.md
	$(BIN)/python benchmarks/fix.py > reports/fix.md
	$(BIN)/python benchmarks/survey.py > reports/survey.md
	$(BIN)/python benchmarks/bench.py > reports/bench.md
	$(BIN)/python benchmarks/env.py > reports/env.md
	$(BIN)/python benchmarks/watching.py > reports/watching.md
	$(BIN)/python benchmarks/wrapper.py --heading > reports/wrapper.md
	.venv-torch-2.16.0/bin/python benchmarks/wrapper.py >> reports/wrapper.md

compatibility: $(MATRIX:%=.venv-kernels-%/ready) .venv-kernels-$(TORCH)/ready
	set -e; for ready in $^; do CUDA_VISIBLE_DEVICES= $${ready%/ready}/bin/python benchmarks/compatibility.py; done

.venv/ready: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q torch==$(TORCH) -e '.[test,lint]'
	touch $@

.venv-libraries/ready: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install -q torch==$(TORCH) -e '.[test]' flydsl==0.5.0 ninja numba setuptools triton==3.7.1
	touch $@

# Each is a download of several gigabytes, which uv keeps for next time.
define with_torch
	$(BIN)/pip install -q uv
	$(BIN)/uv venv -q --allow-existing --python $(PYTHON) $(@D)
	$(BIN)/uv pip install -q --compile-bytecode --python $(@D)/bin/python torch==$* -e '.[test]' setuptools $(1)
	touch $@
endef

.venv-torch-%/ready: pyproject.toml | .venv/ready
	$(call with_torch)

.venv-kernels-%/ready: pyproject.toml | .venv/ready
	$(call with_torch,$(KERNEL_LIBRARIES))
