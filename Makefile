# Every target does its own set-up, into .venv/ and build/. Nothing is installed anywhere else.

PYTHON ?= python3
# Compiling the kernels takes minutes, so by default only a machine that can run them does.
TIGON_CUDA ?= $(shell nvidia-smi -L >/dev/null 2>&1 && echo ON || echo OFF)
CMAKE_ARGS ?=
PYTEST_ARGS ?=
# How many test files run at a time.
TEST_WORKERS ?= 2
# Which of tests/hosts/test_NAME.py to run.
HOSTS ?= *
# Containers often set it, and every process that a test starts would then compile torch's Python anew.
unexport PYTHONDONTWRITEBYTECODE

# Other major versions format and warn differently.
CLANG_FORMAT ?= $(shell command -v clang-format-14 || echo clang-format)
RUN_CLANG_TIDY ?= $(shell command -v run-clang-tidy-14 || echo run-clang-tidy)

UV_VERSION := 0.13.15
GOOGLETEST_URL ?= https://github.com/google/googletest.git
GOOGLETEST_TAG := v1.15.2
# Debian's googletest package puts the source here. Elsewhere it is cloned.
GOOGLETEST := $(or $(wildcard /usr/src/googletest),build/googletest/source)

BIN := $(CURDIR)/.venv/bin
UV := build/uv-$(UV_VERSION)/bin/uv
PYTEST := "$(BIN)/pytest" --numprocesses=$(TEST_WORKERS) --dist=loadfile
INSTALLED := .venv/.installed
CROSS_TOOLS := build/aarch64/tools
LIBRARY := src/tigon/libtigon.so
CXX_SOURCES = $(shell find csrc tests/cpp -name '*.cpp' -o -name '*.h' -o -name '*.cu' -o -name '*.cuh')

CONFIGURE = "$(BIN)/cmake" -S . -B build -G Ninja -DCMAKE_BUILD_TYPE=Release \
	-DCMAKE_MAKE_PROGRAM="$(BIN)/ninja" -DPython_EXECUTABLE="$(BIN)/python" -DTIGON_CUDA=$(TIGON_CUDA) \
	$(if $(TIGON_CUDA_ARCHITECTURES),-DTIGON_CUDA_ARCHITECTURES="$(TIGON_CUDA_ARCHITECTURES)") $(CMAKE_ARGS)

ifneq ($(shell $(CXX) -x c++ -E -include gtest/gtest.h /dev/null >/dev/null 2>&1 && echo found),found)
MISSING_GOOGLETEST := $(GOOGLETEST)
endif

.PHONY: setup wheel demo test test-all test-cpp test-aarch64 test-hosts lint format clean configure-tests
.NOTPARALLEL:  # The targets share one build folder, and Ninja already uses every core.

setup: $(INSTALLED)
	$(CONFIGURE)
	"$(BIN)/cmake" --build build --target tigon
	@# install replaces the file. Writing into it would crash any process that has it loaded.
	cmp -s build/libtigon.so $(LIBRARY) || install build/libtigon.so $(LIBRARY)

# auditwheel tags the wheel with the oldest glibc that it runs on. libtorch is the user's own, so it is left out.
wheel: $(INSTALLED)
	$(UV) sync --frozen --inexact --only-group wheel
	PATH="$(BIN):$$PATH" TIGON_CUDA=ON TIGON_CUDA_ARCHITECTURES="$(or $(TIGON_CUDA_ARCHITECTURES),all)" $(UV) build --wheel \
		--no-build-isolation --python "$(BIN)/python" -C build-dir=build/wheel/cmake --out-dir build/wheel/untagged --clear
	PATH="$(BIN):$$PATH" auditwheel repair --exclude libtorch_cpu.so --wheel-dir dist build/wheel/untagged/*.whl

demo: setup
	"$(BIN)/tigon" demo

test: test-cpp
	$(PYTEST) -m 'not slow and not timed' $(PYTEST_ARGS)

# A timed test measures how long something takes, so it runs with nothing beside it.
test-all: test-cpp
	$(PYTEST) -m 'not timed' $(PYTEST_ARGS)
	"$(BIN)/pytest" -m timed $(PYTEST_ARGS)

test-cpp: setup configure-tests
	"$(BIN)/cmake" --build build --target tigon_tests
	"$(BIN)/ctest" --test-dir build --output-on-failure --no-tests=error

# Runs the C++ tests as a GB200's CPU would. It needs Debian's g++-aarch64-linux-gnu and qemu-user, and no torch.
test-aarch64: $(UV) $(GOOGLETEST)
	UV_PROJECT_ENVIRONMENT=$(CROSS_TOOLS) $(UV) sync --frozen --only-group cmake
	$(CROSS_TOOLS)/bin/cmake -S . -B build/aarch64 -G Ninja -Wno-deprecated --toolchain cmake/aarch64.cmake \
		-DCMAKE_MAKE_PROGRAM="$(abspath $(CROSS_TOOLS))/bin/ninja" -DTIGON_CUDA=OFF -DTIGON_BUILD_LIBRARY=OFF \
		-DTIGON_BUILD_TESTS=ON -DTIGON_GOOGLETEST_SOURCE="$(abspath $(GOOGLETEST))"
	$(CROSS_TOOLS)/bin/cmake --build build/aarch64
	$(CROSS_TOOLS)/bin/ctest --test-dir build/aarch64 --output-on-failure --no-tests=error

test-hosts: setup
	$(PYTEST) $(HOSTS:%=tests/hosts/test_%.py) $(PYTEST_ARGS)

# clang-tidy 14 cannot parse CUDA 13, so .cu files get only clang-format and nvcc's warnings.
lint: $(UV) configure-tests
	$(UV) lock --check
	"$(BIN)/ruff" format --check
	"$(BIN)/ruff" check
	"$(BIN)/mypy"
	"$(BIN)/lint-imports"
	$(CLANG_FORMAT) --dry-run --Werror $(CXX_SOURCES)
	$(RUN_CLANG_TIDY) -p build -quiet -extra-arg=-Wno-unknown-warning-option '/(csrc|tests/cpp)/.*\.cpp$$'

format: $(INSTALLED)
	"$(BIN)/ruff" check --fix-only
	"$(BIN)/ruff" format
	$(CLANG_FORMAT) -i $(CXX_SOURCES)

clean:
	rm -rf build $(LIBRARY)

configure-tests: $(INSTALLED) $(MISSING_GOOGLETEST)
	$(CONFIGURE) -DTIGON_BUILD_TESTS=ON -DTIGON_GOOGLETEST_SOURCE="$(abspath $(MISSING_GOOGLETEST))"

# The editable install skips CMake, which `setup` runs itself in a folder that lasts.
$(INSTALLED): pyproject.toml uv.lock | $(UV)
	$(UV) sync --frozen --inexact --no-install-project
	$(UV) pip install --python "$(BIN)/python" --no-deps --no-build-isolation \
		-C wheel.cmake=false -C editable.mode=inplace --editable .
	touch $@

# Distributions split pip and venv out of Python, so either may be missing.
$(UV):
	$(PYTHON) -m pip install --quiet --target build/uv-$(UV_VERSION) uv==$(UV_VERSION) || { \
		$(PYTHON) -m venv build/uv-$(UV_VERSION) && $(@D)/pip install --quiet uv==$(UV_VERSION); }

build/googletest/source:
	git clone --quiet --depth 1 --branch $(GOOGLETEST_TAG) $(GOOGLETEST_URL) $@
