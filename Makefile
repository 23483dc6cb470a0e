# Each target sets up what it needs in .venv and build/. CONTRIBUTING.md explains the settings.
PYTHON ?= python3
CONSTRAINTS ?= constraints.txt
# Some GPU tests need all of its memory.
WORKERS ?= $(if $(shell command -v nvidia-smi || command -v xpu-smi),0,2)

# pip leaves bytecode to the first import. Where a container forbids that, each process would compile torch anew.
unexport PYTHONDONTWRITEBYTECODE

BIN := $(CURDIR)/.venv/bin
RUN := PATH="$(BIN):$$PATH"
CONFIGURE := $(RUN) cmake -S . -G Ninja -DRINGATTN_TEST_LIBRARIES=ON
KERNEL_SOURCES = $(shell find kernels -name '*.h' -o -name '*.cpp')
BEST_INSTRUCTION_SET = "$(BIN)/python" -c 'from ringattn_nn.backends import cpu; print(cpu.build_of(cpu.usable_instruction_sets()[-1]))'
EXTRAS := sycl,hf,trl,diffusers,bench,dev
EDITABLE := --config-settings wheel.cmake=false --config-settings editable.mode=inplace --editable
# install NAME,REQUIREMENTS. .venv/NAME is a copy of what it was last installed from, so that a change takes effect.
install = cat pyproject.toml "$(CONSTRAINTS)" | cmp -s - .venv/$(1) || { set -ex; \
  .venv/bin/pip install --no-compile --constraint "$(CONSTRAINTS)" $(2); \
  cat pyproject.toml "$(CONSTRAINTS)" >.venv/$(1); }
# -S keeps the editable install from leading imports back to the tree. Leaks are not looked for: the interpreter has
# its own, and the kernels allocate nothing.
SANITIZED_PYTHON = PYTHONPATH="$$(echo "$(BIN)"/../lib/python*/site-packages)" ASAN_OPTIONS=detect_leaks=0 \
  LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" "$(BIN)/python" -S

.PHONY: build compile tools environment demo test sweeps sweep-models sweep-diffusion triton-chips \
  lint reference launchers frameworks sanitize install-routes clean

# pip keeps one core busy for minutes, so the compilers run beside it.
build: tools
	@$(MAKE) --no-print-directory --jobs 2 environment compile

# Compiles what changed, and puts the libraries in the tree, from which the package runs. With make's flags,
# ninja would keep to its two jobs. It would also leave the longest one, xmx, for the end, when a core is idle.
compile: tools
	$(CONFIGURE) -B build/kernels -DPython_EXECUTABLE="$(BIN)/python"
	test -f build/kernels/xmx.missing || $(RUN) MAKEFLAGS= cmake --build build/kernels --target kernels/xmx/all
	$(RUN) MAKEFLAGS= cmake --build build/kernels
	rm -rf ringattn_nn/lib
	$(RUN) cmake --install build/kernels --prefix . >/dev/null

tools:
	@test -x .venv/bin/pip || $(PYTHON) -m venv .venv
	@$(call install,tools,cmake ninja "py-rattler>=0.30; sys_platform == 'linux' and platform_machine == 'x86_64'")

environment: tools
	@$(call install,everything,$(EDITABLE) '.[$(EXTRAS)]')

# On "openmp" for this processor alone: the same kernels as "sycl-cpu", without Intel's compiler and runtime.
demo: tools
	@$(call install,demo,$(EDITABLE) '.[hf]')
	RINGATTN_SYCL=off $(CONFIGURE) -B build/demo >/dev/null
	target=ringattn_openmp_$$($(BEST_INSTRUCTION_SET)) && $(RUN) cmake --build build/demo --target $$target && \
	  $(RUN) cmake --install build/demo --component $$target --prefix . >/dev/null
	$(RUN) ringattn-nn finetune --model HuggingFaceTB/SmolLM2-135M --data README.md --output runs/demo --overwrite \
	  --no-checkpoints --nproc 2 --device cpu --backend openmp --seq-len 512 --steps 6 --lr 1e-4 --verify

lint: environment
	$(RUN) ruff check
	$(RUN) ruff format --check
	$(RUN) mypy
	@$(RUN) clang-format --dry-run --Werror $(KERNEL_SOURCES)

reference: environment
	$(RUN) python tools/write_reference.py

# Threads that spin while they wait would take the cores from the other worker's ranks.
test: tools
	@$(MAKE) --no-print-directory --jobs 2 lint compile
	$(RUN) OMP_WAIT_POLICY=passive pytest --numprocesses $(WORKERS) --dist loadfile

sweeps: build
	$(RUN) pytest -m sweep --timeout 0
	$(RUN) RINGATTN_EXAMPLES=$${RINGATTN_EXAMPLES:-300} pytest -m hypothesis --timeout 0

sweep-models: build
	$(RUN) pytest -m sweep --timeout 0 -s tests/hf/test_sweep.py

sweep-diffusion: build
	$(RUN) pytest -m sweep --timeout 0 -s tests/diffusion/test_models.py -k "class"

# Compiles every row of the Triton tile table for each chip, with no GPU.
triton-chips: environment
	$(RUN) pytest -m sweep --timeout 0 tests/backends/test_triton.py

# On a real Slurm and MPICH; .ci/with-slurm says what that needs. MPICH has a folder, since Intel's MPI has an mpiexec too.
launchers: environment
	test -d build/mpich || $(RUN) pip install --no-deps --target build/mpich mpich
	$(RUN) MPICH_DIR="$(CURDIR)/build/mpich" .ci/with-slurm pytest -m sweep tests/comm/test_slurm.py \
	  "tests/cli/test_run.py::test_under_each_launcher[srun]"

# DeepSpeed, sentence-transformers, ms-swift and axolotl, which are large installs.
frameworks: build
	$(RUN) .ci/frameworks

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
