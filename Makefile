# Every target makes its own environment in .venv, from the versions in constraints.txt.
PYTHON ?= python3
VENV ?= .venv
export PATH := $(abspath $(VENV))/bin:$(PATH)

INSTALL = $(VENV)/bin/python -m pip install --quiet --constraint constraints.txt
BUILD_INPUTS = pyproject.toml constraints.txt CMakeLists.txt $(wildcard cpp/*.* cpp/*/*.* cpp/*/*/*.*)
# Tests run side by side, so each keeps to one core.
PYTEST = OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 $(VENV)/bin/python -m pytest

TEXT ?= text
LABEL ?= label
TIME ?= date

.PHONY: demo test test-system test-slow lint sanitize

demo: $(VENV)/product
	$(VENV)/bin/tempreg demo $(if $(DATA),--data "$(DATA)" --text "$(TEXT)" --label "$(LABEL)" --time "$(TIME)")

test: $(VENV)/tools
	$(PYTEST) --numprocesses auto --maxprocesses 4 --dist loadfile

test-system: $(VENV)/tools
	$(PYTEST) -m "system and not slow" -rs

test-slow: $(VENV)/tools
	$(INSTALL) ray pyspark
	$(PYTEST) -m slow -rs

lint: $(VENV)/tools
	$(VENV)/bin/ruff check
	$(VENV)/bin/ruff format --check
	$(VENV)/bin/clang-format --dry-run --Werror $$(find cpp -name '*.h' -o -name '*.cpp')
	$(VENV)/bin/lint-imports
	$(VENV)/bin/mypy

sanitize: $(VENV)/tools
	tests/sanitize.sh

$(VENV)/product: $(BUILD_INPUTS)
	test -d $(VENV) || $(PYTHON) -m venv $(VENV)
	$(INSTALL) --editable .
	touch $@

$(VENV)/tools: $(VENV)/product requirements-dev.txt
	$(INSTALL) --requirement requirements-dev.txt
	touch $@
