# Each target sets up what it needs in .venv and build/. docs/install.md explains the settings.
PYTHON ?= python3
CONSTRAINTS ?= constraints.txt

BIN := $(CURDIR)/.venv/bin
RUN := PATH="$(BIN):$$PATH"
CONFIGURE := $(RUN) cmake -S . -G Ninja -DPython_EXECUTABLE="$(BIN)/python" -DRINGATTN_TEST_LIBRARIES=ON
KERNEL_SOURCES = $(shell find kernels -name '*.h' -o -name '*.cpp')
DEMO_BACKEND = $$(test -e ringattn_nn/lib/sycl-cpu.missing && echo openmp || echo sycl-cpu)
# -S keeps the editable install from leading imports back to the tree. Leaks are not looked for: the interpreter has
# its own, and the kernels allocate nothing.
SANITIZED_PYTHON = PYTHONPATH="$$(echo "$(BIN)"/../lib/python*/site-packages)" ASAN_OPTIONS=detect_leaks=0 \
  LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" "$(BIN)/python" -S

.PHONY: build environment demo test sweeps sweep-models triton-chips lint sanitize install-routes clean

# Compiles what changed, and puts the libraries in the tree, from which the package runs.
build: environment
	$(CONFIGURE) -B build/kernels
	$(RUN) cmake --build build/kernels
	rm -rf ringattn_nn/lib
	$(RUN) cmake --install build/kernels --prefix . >/dev/null

# .venv/requirements is a copy of what was last installed from, so that another CONSTRAINTS takes effect.
environment:
	@cat pyproject.toml "$(CONSTRAINTS)" | cmp -s - .venv/requirements || { \
	  set -ex; \
	  test -x .venv/bin/pip || $(PYTHON) -m venv .venv; \
	  .venv/bin/pip install --constraint "$(CONSTRAINTS)" --editable '.[sycl,hf,trl,bench,dev]' \
	    --config-settings wheel.cmake=false --config-settings editable.mode=inplace; \
	  cat pyproject.toml "$(CONSTRAINTS)" >.venv/requirements; }

demo: build
	$(RUN) ringattn-nn finetune --model HuggingFaceTB/SmolLM2-135M --data README.md --output runs/demo --overwrite \
	  --no-checkpoints --nproc 2 --device cpu --backend $(DEMO_BACKEND) --seq-len 512 --steps 12 --lr 1e-4 --verify

lint: environment
	$(RUN) ruff check
	$(RUN) ruff format --check
	$(RUN) mypy
	@$(RUN) clang-format --dry-run --Werror $(KERNEL_SOURCES)

test: lint build
	$(RUN) pytest

sweeps: build
	$(RUN) pytest -m sweep --timeout 0

sweep-models: build
	$(RUN) pytest -m sweep --timeout 0 -s tests/hf/test_sweep.py

# Compiles every row of the Triton tile table for each chip, with no GPU.
triton-chips: environment
	$(RUN) pytest -m sweep --timeout 0 tests/backends/test_triton.py

# In a copy of the package, since a sanitised library aborts any Python that has not preloaded the sanitiser.
sanitize: environment
	RINGATTN_SYCL=off $(CONFIGURE) -B build/sanitize -DRINGATTN_SANITIZE=ON
	$(RUN) cmake --build build/sanitize
	rm -rf build/sanitized && mkdir build/sanitized
	cp -R ringattn_nn tests pyproject.toml build/sanitized && rm -rf build/sanitized/ringattn_nn/lib
	$(RUN) cmake --install build/sanitize --prefix build/sanitized >/dev/null
	cd build/sanitized && $(SANITIZED_PYTHON) -c 'import ringattn_nn; assert "sanitized" in ringattn_nn.__file__'
	cd build/sanitized && $(SANITIZED_PYTHON) -m pytest --capture=sys -k openmp \
	  tests/backends/test_kernels.py tests/backends/test_cpu_kernels.py

install-routes:
	PYTHON="$(PYTHON)" CONSTRAINTS="$(abspath $(CONSTRAINTS))" .ci/install-routes

clean:
	rm -rf build dist ringattn_nn/lib
