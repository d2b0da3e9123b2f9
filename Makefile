PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
VLLM := .venv-vllm
OLDEST := $(VENV)/oldest
NATIVE := $(shell find csrc -type f) CMakeLists.txt setup.py
CXX_FILES := $(shell find csrc tests -name '*.cpp' -o -name '*.h' -o -name '*.cu' -o -name '*.cuh')
BUNDLED := HuggingFaceTB/SmolLM2-360M-Instruct HuggingFaceTB/SmolLM3-3B \
           HuggingFaceTB/SmolLM2-135M-Instruct HuggingFaceTB/SmolLM2-1.7B-Instruct \
           openai-community/gpt2

.PHONY: demo test test-oldest test-vllm test-vllm-parallel lint bench gpu-check gpu-check-rehearsal spaces

demo: $(VENV)/runnable
	$(BIN)/ulens-fast ask "Was Hamlet left-handed, and did he love Ophelia?"

test: $(VENV)/installed
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n 2 --dist worksteal

# The tests against the oldest transformers and Triton supported, which shadow the venv's own.
# Plugins are not autoloaded, since the shadowed packages register some.
test-oldest: $(OLDEST)/installed
	PYTHONPATH=$(CURDIR)/$(OLDEST) $(BIN)/python -c \
	  "import transformers; assert transformers.__version__.startswith('5.17.')"
	PYTHONPATH=$(CURDIR)/$(OLDEST) OMP_NUM_THREADS=1 PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 \
	  $(BIN)/python -m pytest -p xdist -n 2 --dist worksteal -m "not builds and not browser"

test-vllm: $(VLLM)/installed
	$(VLLM)/bin/python -m pytest tests/engines/vllm --confcutdir tests/engines/vllm -m "not parallel" -n 2 --dist loadfile

test-vllm-parallel: $(VLLM)/installed
	$(VLLM)/bin/python -m pytest tests/engines/vllm --confcutdir tests/engines/vllm -m parallel

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)

bench: $(VENV)/installed
	$(BIN)/python -m pytest benchmarks --benchmark-columns=median,iqr,rounds

# Offline, with the system's Python and packages. STAGES="kernel-speed" runs only those named.
gpu-check:
	$(PYTHON) -m benchmarks.gpu_check $(STAGES)

gpu-check-rehearsal: $(VENV)/installed
	PATH="$(CURDIR)/$(BIN):$$PATH" python -m benchmarks.gpu_check --rehearse $(STAGES)

# Refits the bundled spaces. An interrupted run resumes from build/spaces.
spaces: $(VENV)/installed
	for model in $(BUNDLED); do \
	  file=ulens_fast/fitting/bundled/$${model#*/}.safetensors; rm -f $$file; \
	  ULENS_FAST_CACHE=build/spaces $(BIN)/ulens-fast fit --model $$model --dtype float32 -o $$file || exit; \
	done

# The package and its own requirements alone, which is all that the demo needs.
$(VENV)/runnable: pyproject.toml requirements-dev.txt $(NATIVE)
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --constraint requirements-dev.txt -e .
	touch $@

$(VENV)/installed: pyproject.toml requirements-dev.txt $(NATIVE)
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet -r requirements-dev.txt -e '.[test,lint]'
	touch $@ $(VENV)/runnable

$(OLDEST)/installed: $(VENV)/installed
	$(BIN)/python -m pip install --quiet --upgrade --no-deps --target $(OLDEST) 'triton==3.6.*; sys_platform == "linux"'
	$(BIN)/python -m pip install --quiet --upgrade --target $(OLDEST) 'transformers==5.17.*'
	touch $@

# vLLM's wheel goes in without its own requirements, which would bring the CUDA libraries.
$(VLLM)/installed: pyproject.toml requirements-dev.txt tests/support/vllm/requirements.txt $(NATIVE)
	test -x $(VLLM)/bin/python || $(PYTHON) -m venv $(VLLM)
	$(VLLM)/bin/python -m pip install --quiet -r requirements-dev.txt -r tests/support/vllm/requirements.txt -e .
	$(VLLM)/bin/python -m pip install --quiet --no-deps vllm==0.36.0
	touch $@
