PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
SYSTEM_PACKAGES := PYTHON="$(PYTHON)" sh scripts/system-packages.sh
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest
ON_TWO_CORES := --numprocesses 2 --dist loadfile --no-loadscope-reorder
OLDEST_TIMM := $(VENV)/oldest-timm

# Without a CUDA toolkit, the tests get one in the environment. This file holds its folder.
ifeq ($(shell command -v nvcc || command -v "$${CUDA_HOME:-.}/bin/nvcc"),)
TOOLKIT := $(VENV)/.cuda-home
WITH_TOOLKIT := CUDA_HOME="$$(cat $(TOOLKIT))"
endif

.PHONY: benchmarks demo docs quick test test-packages
.DELETE_ON_ERROR:
# Neither apt nor pip can run twice at once.
.NOTPARALLEL:

demo: $(VENV)/.installed-demo
	@$(BIN)/lit-shift fit --config demo/glyphs

# Files run in order, so that the slow ones of tests/cuda do not come last and leave a core idle.
# For the same reason mypy and the tests on the oldest timm run beside them.
test: $(VENV)/.installed-dev $(OLDEST_TIMM) $(TOOLKIT)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	{ $(BIN)/mypy && PYTHONPATH="$(abspath $(OLDEST_TIMM))" $(PYTEST) -q -m timm tests/models tests/released tests/storage; } & \
	$(WITH_TOOLKIT) $(PYTEST) $(ON_TWO_CORES); \
	tested=$$?; wait $$! && exit $$tested

# It leaves out what compiles, FFCV, most whole training runs, and five in six random examples.
QUICK := $(addprefix tests/,wta functional compiler models data storage released preprocessing \
	cli/test_trainer.py training/test_classifier.py test_private_names.py test_package.py)
QUICK += $(addprefix --ignore=tests/,data/test_augmentation.py data/test_loaders.py \
	data/test_memory.py data/test_prepared.py wta/test_hugging_face.py)
quick: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(PYTEST) $(ON_TWO_CORES) -q -rfE -m "not slow" --hypothesis-profile quick $(QUICK)

docs: $(VENV)/.installed-dev
	$(BIN)/python scripts/api_reference.py

benchmarks: $(VENV)/.installed-benchmarks
	$(BIN)/python -m benchmarks

# Not python: an environment whose creation failed has that already.
$(BIN)/pip:
	@$(SYSTEM_PACKAGES) venv
	@$(PYTHON) -m venv $(VENV)

$(VENV)/.installed-%: pyproject.toml setup.py | $(BIN)/pip
	@echo "Installing lit_shift into $(VENV). The first time, this takes a few minutes."
	@$(BIN)/python -m pip install --editable ".[$*]" --disable-pip-version-check $(PIP_FLAGS)
	@touch $@

$(VENV)/.installed-demo: PIP_FLAGS := -qq
# Python then compiles just the modules that are used, and keeps them for the tests' many processes.
$(VENV)/.installed-dev: PIP_FLAGS := --no-compile
unexport PYTHONDONTWRITEBYTECODE

# pip compiles FFCV against these packages, so they come first.
$(VENV)/.installed-dev: | test-packages
test-packages:
	@$(SYSTEM_PACKAGES) test

$(OLDEST_TIMM): $(VENV)/.installed-dev
	$(BIN)/python -m pip install --no-deps "$$(sed -n 's/.*"timm>=\([0-9.]*\).*/timm==\1/p' pyproject.toml)" \
		--target $@ --upgrade --no-compile --disable-pip-version-check
	@touch $@

$(VENV)/.cuda-home: $(VENV)/.installed-dev
	sh scripts/cuda-toolkit.sh $(VENV) > $@
