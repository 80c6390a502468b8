# Everyday commands. docs/install.md says what each one needs.

PYTHON ?= python3
export JOBS ?= $(shell nproc)

BUILD := build/venv
# PYTHONPATH could put a checkout, without its compiled parts, before the installed package. Modules
# are compiled when first imported, which PyTorch can't afford to repeat in every process.
IN_VENV := env -u PYTHONPATH -u PYTHONDONTWRITEBYTECODE PATH="$$PWD/.venv/bin:$$PATH"
# Past 8 workers, start-up time and GPU memory outweigh the gain.
PYTEST := -m pytest --numprocesses auto --maxprocesses 8
CTEST = $(IN_VENV) ctest --test-dir $(BUILD) --parallel $(JOBS) --output-on-failure --no-tests=error
EMULATED = $(IN_VENV) FOVEATE_EMULATOR_BUILD=$(BUILD) python $(PYTEST)
AS_SM_86 := FOVEATE_TARGET=compute_86 FOVEATE_SHARED_LIMIT=101376
AS_SM_75 := FOVEATE_TARGET=compute_75 FOVEATE_SHARED_LIMIT=65536
# The one in PyTorch's cu128 wheels, whose ptxas serialises products that 13's doesn't.
OLDER_NVRTC := build/nvrtc-12.8/nvidia/cuda_nvrtc/lib/libnvrtc.so.12
export CMAKE_PREFIX_PATH := $(CURDIR)/build/googletest/usr:$(CMAKE_PREFIX_PATH)

# The GPU tests of kernels, without those of the commands, the examples and bundles for Hopper.
CONFORMANCE := -m gpu $(patsubst %,--ignore=tests/python/test_%.py,bench built_kernels cli example flex_builds serve_gpt2)

GPU_CHECKS := gpu-memcheck gpu-synccheck gpu-racecheck

HOOK_TESTS := _packing _requests _architectures _batching _lists

sources = $(wildcard $(shell git ls-files --cached --others --exclude-standard $(1)))
CXX_SOURCES = $(call sources,'*.c' '*.h' '*.cpp' '*.hpp' '*.cu' '*.cuh')

# Builds the wheel that users get, and installs it in .venv. The argument turns the C++ tests,
# which share its object files, ON or OFF.
install = $(IN_VENV) pip install --no-build-isolation --no-deps --force-reinstall . \
	-Cbuild-dir=$(BUILD) -Ccmake.define.CMAKE_UNITY_BUILD=ON -Ccmake.define.FOVEATE_TESTS=$(1)

.PHONY: run test test-architectures test-transformers test-install sanitize lint format same-kernels
.PHONY: test-emulator test-vllm test-diffusers test-sglang test-gpu test-portable memcheck $(GPU_CHECKS)
.PHONY: venv build build-in-place googletest gpu
.NOTPARALLEL:

# These set up .venv, and use nothing else of the machine's but Python and the C++ compiler.

run: .venv/has-test
	$(call install,OFF)
	$(IN_VENV) python examples/train_gpt.py $(ARGS)

test: build $(OLDER_NVRTC)
	$(CTEST) --label-exclude sweep
	FOVEATE_NVRTC=$$PWD/$(OLDER_NVRTC) $(CTEST) --tests-regex HopperKernels
	$(IN_VENV) python $(PYTEST) $(ARGS)
ifeq ($(shell uname -m)$(ARGS),x86_64)
	$(EMULATED) tests/hopper_emulator -m quick
endif

# All that `make test` samples of the emulator, and the portable kernels as two older chips.
test-emulator: build
	$(CTEST) --tests-regex Emulator
	$(EMULATED) tests/hopper_emulator $(ARGS)
	FOVEATE_PORTABLE=1 $(AS_SM_86) $(EMULATED) tests/hopper_emulator/test_kernels.py $(ARGS)
	FOVEATE_PORTABLE=1 $(AS_SM_75) $(EMULATED) tests/hopper_emulator/test_kernels.py $(ARGS)

# `make test` takes a sample of these. TRANSFORMERS=oldest or newest picks another release.
test-architectures: build $(TRANSFORMERS:%=build/transformers-%)
	$(IN_VENV) $(TRANSFORMERS:%=PYTHONPATH=build/transformers-%) FOVEATE_ARCHITECTURES=all \
		python -m pytest tests/python/test_transformers_architectures.py $(ARGS)

# The hook's quick tests under the two other releases, on the package that `make build` installed.
test-transformers: build/transformers-oldest build/transformers-newest
	for release in $^; do \
		$(IN_VENV) PYTHONPATH=$$release FOVEATE_ARCHITECTURES=8 python -m pytest \
			$(patsubst %,tests/python/test_transformers%.py,$(HOOK_TESTS)) \
			tests/python/test_sparse_transformers.py $(ARGS) || exit; \
	done

# A real vLLM on the CPU, on the package that `make build` installed. ALL=1 adds the slow cases.
test-vllm: build build/vllm
	$(IN_VENV) PYTHONPATH=build/vllm python -m pytest tests/vllm_engine \
		$(if $(ALL),,-m 'not slow') $(ARGS)

# Each needs a process of its own, as importing SGLang patches transformers.
test-diffusers test-sglang: test-%: build build/%
	$(IN_VENV) PYTHONPATH=build/$* FOVEATE_REQUIRE_ENGINES=1 python -m pytest \
		tests/python/test_$*.py $(ARGS)

test-install: .venv/has-install
	$(IN_VENV) PYTHON=$(PYTHON) scripts/check-installs

sanitize: .venv/has-test googletest
	$(IN_VENV) cmake --preset sanitize
	$(IN_VENV) cmake --build --preset sanitize --parallel $(JOBS)
	$(IN_VENV) ctest --preset sanitize --parallel $(JOBS) --no-tests=error

lint: venv googletest
	$(IN_VENV) ruff format --check
	$(IN_VENV) ruff check
	$(IN_VENV) mypy
	@echo clang-format
	@$(IN_VENV) clang-format --dry-run --Werror $(CXX_SOURCES)
	$(IN_VENV) cmake --preset lint --log-level=WARNING
	@echo scripts/tidy-host
	@$(IN_VENV) scripts/tidy-host build/lint $(filter %.cpp,$(CXX_SOURCES))
	$(IN_VENV) clang-tidy --quiet $(filter %.c,$(CXX_SOURCES)) -- -std=c11 -Iinclude
	$(IN_VENV) scripts/tidy-kernels

format: .venv/has-lint
	$(IN_VENV) ruff check --select I --fix
	$(IN_VENV) ruff format
	@$(IN_VENV) clang-format -i $(CXX_SOURCES)

REV ?= HEAD
same-kernels: .venv/has-test
	$(IN_VENV) scripts/same-kernels $(REV) $(ARGS)

venv: .venv/has-test .venv/has-lint

build: .venv/has-test googletest
	$(call install,ON)

googletest:
	@scripts/fetch-googletest build/googletest

$(OLDER_NVRTC): | .venv/has-pip
	$(IN_VENV) pip install --quiet --upgrade --target build/nvrtc-12.8 nvidia-cuda-nvrtc-cu12==12.8.93

.venv/has-pip:
	$(PYTHON) -m venv .venv
	$(IN_VENV) python -m pip install --quiet 'pip>=25.1'
	@touch $@

# Installs one of pyproject.toml's dependency groups.
.venv/has-test .venv/has-lint .venv/has-install: .venv/has-%: pyproject.toml .venv/has-pip
	$(IN_VENV) pip install --no-compile --group $*
	@touch $@

# Another release of transformers, to put before .venv's on the path.
build/transformers-%: pyproject.toml .venv/has-pip
	rm -rf $@ $@.part
	$(IN_VENV) pip install --quiet --no-compile --no-warn-conflicts --target $@.part --group $(@F)
	mv $@.part $@

# vLLM without its compiled libraries, which are for CUDA, and the few packages that it imports.
build/diffusers build/sglang: pyproject.toml .venv/has-pip
	rm -rf $@ $@.part
	$(IN_VENV) pip install --quiet --no-compile --no-deps --target $@.part --group $(@F)
	mv $@.part $@

build/vllm: tests/vllm_engine/requirements.txt scripts/fetch-vllm | .venv/has-pip
	rm -rf $@ $@.part
	$(IN_VENV) scripts/fetch-vllm $< $@.part
	mv $@.part $@

# These use $(PYTHON) with the packages that it has, and no network.

test-gpu test-portable $(GPU_CHECKS): export PYTHONPATH := $(CURDIR)/python$(if $(PYTHONPATH),:$(PYTHONPATH))
test-gpu test-portable $(GPU_CHECKS): export FOVEATE_REQUIRE_GPU := 1

test-gpu: gpu build-in-place
	ctest --preset dev --parallel $(JOBS) --no-tests=error
	$(PYTHON) $(PYTEST) -m gpu $(ARGS)

test-portable: export FOVEATE_PORTABLE := 1
test-portable: gpu build-in-place
	$(PYTHON) $(PYTEST) $(CONFORMANCE) $(ARGS)
	$(AS_SM_86) $(PYTHON) $(PYTEST) $(CONFORMANCE) $(ARGS)
	$(AS_SM_75) $(PYTHON) $(PYTEST) $(CONFORMANCE) $(ARGS)

memcheck: $(GPU_CHECKS)

# PyTorch's allocator would hide a stray access inside one of its large blocks. API errors are left
# out, as PyTorch provokes some on purpose and Foveate checks its own.
gpu-memcheck: export PYTORCH_NO_CUDA_MEMORY_CACHING := 1
gpu-memcheck: TOOL_OPTIONS := --padding 256 --report-api-errors no
# These look only inside a kernel, so they leave out PyTorch's.
gpu-synccheck gpu-racecheck: TOOL_OPTIONS := --kernel-name kns=foveate
# It follows every access to shared memory, and would outlast a GPU test's usual time limit.
gpu-racecheck: TEST_OPTIONS := --timeout 600

# The test files for caches, splits, merging and decoding, and a few cases of each other kernel.
# Each shard has a sanitizer to itself, as pytest's own workers can hang under one.
SHARDS ?= 8
$(GPU_CHECKS): gpu-%: gpu build-in-place
	seq $(SHARDS) | xargs -P $(SHARDS) -I{} env FOVEATE_TEST_SHARD={}/$(SHARDS) \
		compute-sanitizer --tool $* --error-exitcode 1 --launch-timeout 300 $(TOOL_OPTIONS) \
		$(PYTHON) -m pytest -m 'gpu and sanitizer' $(TEST_OPTIONS) $(ARGS)

build-in-place:
	cmake --preset dev -DPython_EXECUTABLE="$$($(PYTHON) -c 'import sys; print(sys.executable)')"
	cmake --build --preset dev --parallel $(JOBS)
	cmake --install build/dev --component python --prefix python

gpu:
	@$(PYTHON) -c 'import sys, torch; torch.cuda.is_available() or sys.exit("PyTorch sees no GPU")'
