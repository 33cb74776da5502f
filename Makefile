# `make` only builds. The other targets install what they lack, through apt and into build/venv.
BUILD ?= build
PREFIX ?= /usr/local
PYTHON ?= python3
JOBS ?= $(shell nproc)
CMAKE_FLAGS ?=
CTEST_FLAGS ?=
TIDY_FLAGS ?=
FUZZ_FLAGS ?= -max_total_time=600
# Each pytest process imports PyTorch and JAX, so more would only cost memory.
PYTEST_JOBS := --numprocesses $(JOBS) --maxprocesses 4 --dist worksteal

VENV := $(abspath $(BUILD))/venv
REQUIREMENTS := test
NEED := scripts/install-packages
PIP := $(VENV)/bin/python -m pip install --quiet
# `package` and `wheel` compile once between them, and later only what has changed.
PACKAGE_FLAGS := --no-deps --config-settings build-dir=$(abspath $(BUILD))/package
# uv compiles no bytecode, so Python must keep what it compiles at each module's first import.
unexport PYTHONDONTWRITEBYTECODE
MAKEFLAGS += --no-print-directory

.NOTPARALLEL:
.PHONY: all demo test test-c test-python test-aarch64 test-bench test-models test-training test-clouds test-cufile test-vllm \
	test-long test-threads test-sweeps test-git-install test-minimal test-release bench bench-report \
	fuzz wheel freeze lint format install clean packages package test-build

all:
	@cmake -S . -B $(BUILD) --log-level=NOTICE -DCMAKE_RULE_MESSAGES=OFF $(CMAKE_FLAGS)
	@cmake --build $(BUILD) --parallel $(JOBS)

packages:
	@$(NEED) build-essential cmake pkg-config libjson-c-dev liburing-dev libisal-dev \
		libblosc-dev libbz2-dev liblz4-dev liblzma-dev libzstd-dev libcurl4-openssl-dev libssl-dev libexpat1-dev \
		clang python3-dev python3-venv

demo: packages all
	@$(BUILD)/examples/demo $(BUILD)/demo.safetensors

test: test-c test-python

test-c: packages
	@$(NEED) libcmocka-dev
	@$(MAKE) all CMAKE_FLAGS="$(CMAKE_FLAGS) -DDUCT_TESTS=ON"
	cd $(BUILD) && ctest --parallel $(JOBS) --output-on-failure --no-tests=error $(CTEST_FLAGS)

# The checks that are too slow for CI. Injected failures and the doubles are the same on every processor.
test-release: lint test-minimal test-git-install test-models test-training test-clouds test-long test-sweeps \
		test-threads test-cufile test-bench
	@$(MAKE) test-aarch64 CTEST_FLAGS="--exclude-regex 'sweep|on_doubles'"
	@$(MAKE) fuzz

# A build with none of the optional libraries, and no GPU kernels.
test-minimal:
	@$(MAKE) test-c BUILD=$(BUILD)/minimal CTEST_FLAGS="--exclude-regex 'gds|sweep|on_doubles'" \
		CMAKE_FLAGS="-DDUCT_URING=OFF -DDUCT_ISAL=OFF -DDUCT_CURL=OFF -DDUCT_CODECS=OFF -DDUCT_KERNELS=OFF"

# pip clones the last commit, so this finds files that were never added to git.
test-git-install: packages
	@$(NEED) git
	$(PYTHON) -m venv --clear $(BUILD)/user
	$(BUILD)/user/bin/pip install --quiet "git+file://$(CURDIR)"
	$(BUILD)/user/bin/python -c \
		'import numpy, tensorduct; tensorduct.save({"w": numpy.arange(9)}, "$(BUILD)/user/w.zarr", compress=True)'
	$(BUILD)/user/bin/tensorduct verify $(BUILD)/user/w.zarr

test-aarch64:
	@$(NEED) g++-aarch64-linux-gnu qemu-user
	scripts/fetch-aarch64 $(BUILD)/aarch64/root
	@AARCH64_ROOT=$(abspath $(BUILD))/aarch64/root $(MAKE) test-c BUILD=$(BUILD)/aarch64 \
		CMAKE_FLAGS="$(CMAKE_FLAGS) -DCMAKE_TOOLCHAIN_FILE=$(abspath cmake/aarch64.cmake)"

$(VENV)/pyvenv.cfg:
	@$(NEED) python3 python3-venv python3-dev
	$(PYTHON) -m venv $(VENV)

$(VENV)/bin/uv: | $(VENV)/pyvenv.cfg
	$(PIP) uv

# Its cache is hard links to the same files, which `make clean` should free.
$(VENV)/%.installed: requirements/%.txt $(VENV)/pyvenv.cfg | $(VENV)/bin/uv
	$(VENV)/bin/uv pip install --quiet --python $(VENV)/bin/python --cache-dir $(BUILD)/uv -r $<
	@touch $@

package: packages $(VENV)/$(REQUIREMENTS).installed
	$(PIP) --force-reinstall $(PACKAGE_FLAGS) .

test-build: package
	@$(NEED) libcmocka-dev git libnuma1 libudev1 locales openssl libfuse3-dev fuse3
	@scripts/fetch-servers $(BUILD)/servers
	@$(MAKE) all CMAKE_FLAGS="$(CMAKE_FLAGS) -DDUCT_TESTS=ON"

test-python: test-build
	TENSORDUCT_TEST_BUILD=$(abspath $(BUILD)) $(VENV)/bin/python -m pytest $(PYTEST_JOBS) $(PYTEST_FLAGS)

# vLLM pins its own PyTorch, so it has an environment of its own.
test-vllm:
	@$(MAKE) package VENV=$(VENV)-vllm REQUIREMENTS=vllm
	TENSORDUCT_TEST_BUILD=$(abspath $(BUILD)) $(VENV)-vllm/bin/python -m pytest tests/vllm

test-bench: test-build
	TENSORDUCT_TEST_BUILD=$(abspath $(BUILD)) $(VENV)/bin/python -m pytest $(PYTEST_JOBS) -m benchmarks

test-models: package
	$(VENV)/bin/python -m pytest -m models

test-training: package
	$(VENV)/bin/python -m pytest $(PYTEST_JOBS) -m training

test-long: test-build
	TENSORDUCT_TEST_BUILD=$(abspath $(BUILD)) $(VENV)/bin/python -m pytest $(PYTEST_JOBS) -m long

# setarch turns off address randomisation: recent kernels have more of it than GCC 12's runtime allows.
test-threads: SKIPPED_SUITES ?= ^sweep
test-threads:
	@setarch -R $(MAKE) test-c BUILD=$(BUILD)/tsan CMAKE_FLAGS=-DDUCT_SANITIZE=thread \
		CTEST_FLAGS="--label-exclude also_on_doubles --exclude-regex '$(SKIPPED_SUITES)'"

# Elsewhere, the long sweeps pass over some calls.
test-sweeps: export TENSORDUCT_TEST_EVERY_CALL = 1
test-sweeps:
	@$(MAKE) test-c BUILD=$(BUILD)/asan CMAKE_FLAGS=-DDUCT_SANITIZE=address,undefined \
		CTEST_FLAGS="--label-exclude also_on_doubles"
	@$(MAKE) test-python PYTEST_FLAGS=tests/python/formats/test_zarr_write_processes.py

test-clouds: test-build $(VENV)/clouds.installed
	@scripts/fetch-servers $(BUILD)/servers --all
	TENSORDUCT_TEST_BUILD=$(abspath $(BUILD)) $(VENV)/bin/python -m pytest $(PYTEST_JOBS) -m clouds $(PYTEST_FLAGS)

test-cufile: test-build
	CTEST_FLAGS="$(CTEST_FLAGS)" scripts/test-cufile $(abspath $(BUILD)) $(VENV)/bin/python $(PYTEST_JOBS) $(PYTEST_FLAGS)

fuzz: packages $(VENV)/test.installed
	@$(NEED) libclang-rt-dev
	@$(MAKE) all BUILD=$(BUILD)/fuzz \
		CMAKE_FLAGS="-DCMAKE_C_COMPILER=clang -DDUCT_FUZZ=ON -DDUCT_SANITIZE=address,undefined"
	$(VENV)/bin/python tests/fuzz/seeds.py $(BUILD)/fuzz/inputs
	JOBS=$(JOBS) scripts/fuzz $(BUILD)/fuzz "$(FUZZ_FLAGS)" $(FUZZ_TARGETS)

bench: package $(VENV)/rivals.installed
	@$(NEED) fio libaio-dev
	@scripts/fetch-servers $(BUILD)/servers
	@$(MAKE) all
	cmake --build $(BUILD) --target kernel_calls
	TENSORDUCT_BENCH_KERNELS=$(abspath $(BUILD))/bench/kernel_calls.so $(VENV)/bin/python bench/run.py $(BENCH_FLAGS)

bench-report: $(VENV)/test.installed
	$(VENV)/bin/python bench/report.py $(wildcard build/bench.json)

wheel: packages $(VENV)/tools.installed
	rm -rf $(BUILD)/wheel dist/tensorduct-*.whl
	$(VENV)/bin/python -m pip wheel --quiet $(PACKAGE_FLAGS) --wheel-dir $(BUILD)/wheel \
		--config-settings cmake.define.DUCT_KERNELS=REQUIRED .
	PATH="$(VENV)/bin:$$PATH" auditwheel repair --wheel-dir dist $(BUILD)/wheel/*.whl

freeze: package all
	$(VENV)/bin/python tests/interface/frozen.py $(BUILD)

lint: packages $(VENV)/test.installed $(VENV)/tools.installed
	@$(NEED) libcmocka-dev git libfuse3-dev
	@$(MAKE) all CMAKE_FLAGS="$(CMAKE_FLAGS) -DDUCT_TESTS=ON"
	PATH="$(VENV)/bin:$$PATH" TIDY_FLAGS="$(TIDY_FLAGS)" scripts/lint $(BUILD)

format: $(VENV)/tools.installed
	$(VENV)/bin/clang-format -i $$(git ls-files -co --exclude-standard '*.[ch]' '*.cpp')
	$(VENV)/bin/ruff format --quiet

# Under sudo the user builds, or the next `make` would meet root's files.
install:
	@$(if $(filter $(shell stat -c %U .),$(SUDO_USER)),sudo -u $(SUDO_USER)) \
		$(MAKE) all BUILD=$(BUILD) CMAKE_FLAGS="$(CMAKE_FLAGS)"
	cmake --install $(BUILD) --prefix $(PREFIX)
	@rm $(BUILD)/install_manifest.txt
	@if [ "$$(id -u)" = 0 ] && [ -z "$(DESTDIR)" ]; then ldconfig; fi

clean:
	rm -rf $(BUILD) dist
