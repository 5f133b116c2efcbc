# make demo [MATRIX=file]     build, then run the demo
# make test [ARGS='-k add']   build, then run the tests
# make lint                   ruff, mypy and clang-format
# make kernels [SM='75 120']  compile the CUDA kernels for these GPUs; needs nvcc alone
#
# If $(PYTHON) has torch, it is used as it is. Otherwise everything goes into .venv.

SHELL := bash
PYTHON ?= python3
TORCH ?= torch>=2.11,<2.15
NVCC ?= nvcc
SM ?= 75 80 86 89 90 100 120

ifeq ($(shell $(PYTHON) -c 'import importlib.util as u; print(u.find_spec("torch") is not None)'),True)
  PY := $(PYTHON)
else
  PY := $(CURDIR)/.venv/bin/python
  ENVIRONMENT := .venv/ready
endif

# Without a network, what is already installed may be enough.
require = @"$(PY)" -m pip install -qq -r requirements/$(1).txt || echo "Going on without all of requirements/$(1).txt"

# Runs the command $(2) behind the one line $(1), which on a terminal counts ninja's steps. Prints the log on failure.
define logged
@mkdir -p build; set -o pipefail; printf '%s ... ' '$(1)'; \
if { $(2); } 2>&1 | tee build/make.log | while read -r step _; do \
  if [[ -t 1 && $$step == \[*/*\] ]]; then printf '\r%s ... %s ' '$(1)' "$$step"; fi; \
done; then echo done; else echo failed; cat build/make.log; exit 1; fi
endef

NATIVE := $(shell find aten_csr -name '*.h' -o -name '*.cpp' -o -name '*.cuh' -o -name '*.cu')
KERNELS := $(foreach sm,$(SM),$(patsubst aten_csr/%.cu,build/sm_$(sm)/%.o,$(filter %.cu,$(NATIVE))))

.PHONY: demo test build lint kernels clean

demo: build
	@"$(PY)" -m torch_csr $(if $(MATRIX),"$(MATRIX)")

test: build
	$(call require,test)
	"$(PY)" -m pytest $(ARGS)

build: $(ENVIRONMENT)
	$(call require,build)
	$(call logged,Building torch_csr,"$(PY)" setup.py build_ext --inplace)

lint: $(ENVIRONMENT)
	$(call require,lint)
	"$(PY)" -m ruff check .
	"$(PY)" -m ruff format --check .
	"$(PY)" -m mypy
	@"$$("$(PY)" -c 'import sysconfig; print(sysconfig.get_path("scripts"))')/clang-format" --dry-run --Werror $(NATIVE)

kernels: $(KERNELS)

define compile_for
build/sm_$(1)/%.o: aten_csr/%.cu $(filter %.h %.cuh,$(NATIVE))
	@mkdir -p $$(@D)
	$(NVCC) -std=c++17 -O3 --extended-lambda --expt-relaxed-constexpr -I. -gencode=arch=compute_$(1),code=sm_$(1) -c $$< -o $$@
endef
$(foreach sm,$(SM),$(eval $(call compile_for,$(sm))))

.venv/ready:
	$(call logged,Installing torch into .venv,$(PYTHON) -m venv .venv && .venv/bin/python -m pip install '$(TORCH)')
	@touch $@

clean:
	rm -rf build dist torch_csr.egg-info torch_csr/_lib torch_csr/_C*.so torch_csr/_build.json
