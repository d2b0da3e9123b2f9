PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
VLLM := .venv-vllm
PREVIOUS_VLLM := .venv-vllm-previous
SGLANG := .venv-sglang
LLAMA := .venv-llama-cpp
OLDEST := $(VENV)/oldest
NATIVE := $(shell find csrc -type f) CMakeLists.txt setup.py
CXX_FILES := $(shell find csrc tests -name '*.cpp' -o -name '*.h' -o -name '*.cu' -o -name '*.cuh')
BUNDLED := HuggingFaceTB/SmolLM2-360M-Instruct HuggingFaceTB/SmolLM3-3B \
           HuggingFaceTB/SmolLM2-135M-Instruct HuggingFaceTB/SmolLM2-1.7B-Instruct \
           openai-community/gpt2

# Here a mistake in the C++ must fail the install, and not leave the package without its extension.
export ULENS_FAST_REQUIRE_EXTENSION := 1

.PHONY: demo test test-all test-oldest test-second-device test-vllm test-vllm-previous test-vllm-parallel test-sglang test-llama-cpp \
        lint docs docs-reference bench gpu-check gpu-check-rehearsal spaces groundings

demo: $(VENV)/runnable
	$(BIN)/ulens-fast ask --grounding \
	  "Kestrel Bikes was founded in Ghent in 1998. Reply with JSON only, with the keys name, city, founded and ceo."

SLOW := hub or browser or builds or launches or large

test: $(VENV)/installed
	HF_HUB_OFFLINE=1 OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n 2 --dist worksteal -m "not ($(SLOW))"

test-all: test
	OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n 2 --dist worksteal -m "$(SLOW)"

# The tests against the oldest transformers and Triton supported, which shadow the venv's own.
# It takes those tests that run a model or a Triton kernel, apart from the manual's examples.
# Plugins are not autoloaded, since the shadowed packages register some.
test-oldest: $(OLDEST)/installed
	PYTHONPATH=$(CURDIR)/$(OLDEST) $(BIN)/python -c \
	  "import transformers; assert transformers.__version__.startswith('5.17.')"
	PYTHONPATH=$(CURDIR)/$(OLDEST) OMP_NUM_THREADS=1 PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 \
	  $(BIN)/python -m pytest -p xdist -n 2 --dist worksteal -m "not builds and not browser" \
	  -k "not cuda-on-host and not test_certificate.py and not test_signals.py and not test_json_values.py" \
	  tests/ops tests/core tests/models tests/fitting tests/engines/hf tests/cli \
	  $(addprefix tests/evaluation/,test_eval.py test_server.py test_usual_answers.py)

# The tests that need a GPU, with a stand-in for one.
test-second-device: $(VENV)/second_device.so
	SECOND_DEVICE=$(CURDIR)/$< OMP_NUM_THREADS=1 $(BIN)/python -m pytest -m gpu tests/engines/hf/test_gpu.py tests/ops

# $(call engine_tests,ENVIRONMENT,FOLDER)
engine_tests = OMP_NUM_THREADS=1 PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 \
  $(1)/bin/python -m pytest -p xdist tests/engines/$(2) --confcutdir tests/engines/$(2)

test-vllm: $(VLLM)/installed
	$(call engine_tests,$(VLLM),vllm) -m "not parallel" -n 2 --dist loadfile

# The same code and tests, on the release before.
test-vllm-previous: $(PREVIOUS_VLLM)/installed
	$(call engine_tests,$(PREVIOUS_VLLM),vllm) -m "not parallel" -n 2 --dist loadfile

test-vllm-parallel: $(VLLM)/installed
	$(call engine_tests,$(VLLM),vllm) -m parallel

test-sglang: $(SGLANG)/installed
	$(call engine_tests,$(SGLANG),sglang) -n 2 --dist loadfile

test-llama-cpp: $(LLAMA)/installed
	$(call engine_tests,$(LLAMA),llama_cpp) -n 2 --dist loadfile

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)

# The manual as a site, in build/site. A link that leads nowhere fails it.
docs: $(VENV)/installed
	$(BIN)/mkdocs build --strict

# Writes docs/api.md and docs/cli.md again, from the docstrings and the commands' options.
docs-reference: $(VENV)/installed
	$(BIN)/python -m docs.generate

bench: $(VENV)/installed
	$(BIN)/python -m pytest benchmarks --benchmark-columns=median,iqr,rounds

# Offline, with the system's Python and packages. STAGES="kernel-speed" runs only those named.
gpu-check:
	$(PYTHON) -m benchmarks.gpu_check $(STAGES)

# It runs no CUDA code, so it compiles none.
gpu-check-rehearsal: $(VLLM)/installed
	CMAKE_ARGS=-DULENS_CUDA=OFF PATH="$(CURDIR)/$(BIN):$$PATH" $(CURDIR)/$(VLLM)/bin/python -m benchmarks.gpu_check --rehearse $(STAGES)

# Refits the bundled spaces. An interrupted run resumes from build/spaces.
spaces: $(VENV)/installed
	for model in $(BUNDLED); do \
	  file=ulens_fast/fitting/bundled/$${model#*/}.safetensors; rm -f $$file; \
	  ULENS_FAST_CACHE=build/spaces $(BIN)/ulens-fast fit --model $$model --dtype float32 --full -o $$file || exit; \
	done

# Refits the bundled groundings, which the fit would otherwise take. It resumes from build/groundings.
groundings: $(VENV)/installed
	for model in $(filter HuggingFaceTB/%,$(BUNDLED)); do \
	  file=ulens_fast/fitting/bundled/groundings/$${model#*/}.safetensors; rm -f $$file; \
	  ULENS_FAST_CACHE=build/groundings $(BIN)/ulens-fast fit --model $$model --grounding --save-grounding $$file || exit; \
	done

# The package and its own requirements alone, which is all that the demo needs.
$(VENV)/runnable: pyproject.toml requirements-dev.txt $(NATIVE)
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --constraint requirements-dev.txt -e .
	touch $@

$(VENV)/installed: pyproject.toml requirements-dev.txt $(NATIVE)
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet -r requirements-dev.txt -e '.[test,lint,docs]'
	touch $@ $(VENV)/runnable

$(VENV)/second_device.so: tests/support/second_device/device.cpp | $(VENV)/installed
	torch=$$($(BIN)/python -c "import importlib.metadata as m; print(m.distribution('torch').locate_file('torch'))"); \
	  $(CXX) -std=c++20 -shared -fPIC -isystem $$torch/include $< -o $@ -L$$torch/lib -lc10 -ltorch_cpu

$(OLDEST)/installed: $(VENV)/installed
	$(BIN)/python -m pip install --quiet --upgrade --no-deps --target $(OLDEST) 'triton==3.6.*; sys_platform == "linux"'
	$(BIN)/python -m pip install --quiet --upgrade --target $(OLDEST) 'transformers==5.17.*'
	touch $@

# An engine's environment lies over the main one, whose torch and build of this package it shares.
%/made: | $(VENV)/installed
	$(PYTHON) -m venv --clear --without-pip $*
	$(BIN)/python -c "import site; print(f'import site; site.addsitedir({site.getsitepackages()[0]!r})')" \
	  > "$$($*/bin/python -c 'import site; print(site.getsitepackages()[0])')/main.pth"
	touch $@

# The servers' wheels go in without their own requirements, which would bring the CUDA libraries.
$(VLLM)/installed: $(VLLM)/made tests/support/vllm/requirements.txt | $(VENV)/installed
	$(VLLM)/bin/python -m pip install --quiet -c requirements-dev.txt -r tests/support/vllm/requirements.txt
	$(VLLM)/bin/python -m pip install --quiet --no-deps vllm==0.36.0
	touch $@

$(PREVIOUS_VLLM)/installed: $(PREVIOUS_VLLM)/made tests/support/vllm/requirements.txt | $(VENV)/installed
	$(PREVIOUS_VLLM)/bin/python -m pip install --quiet -c requirements-dev.txt -r tests/support/vllm/requirements.txt
	$(PREVIOUS_VLLM)/bin/python -m pip install --quiet 'transformers<5.26' 'orjson>=3.11.6'
	$(PREVIOUS_VLLM)/bin/python -m pip install --quiet --no-deps vllm==0.35.0
	touch $@

$(SGLANG)/installed: $(SGLANG)/made tests/support/sglang/requirements.txt | $(VENV)/installed
	$(SGLANG)/bin/python -m pip install --quiet -r tests/support/sglang/requirements.txt
	$(SGLANG)/bin/python -m pip install --quiet --no-deps sglang==1.0.1 xgrammar==0.2.9 compressed-tensors==0.18.0
	touch $@

# The source stays, since the tests make their GGUF files with its converter.
$(LLAMA)/installed: $(LLAMA)/made | $(VENV)/installed
	mkdir -p $(LLAMA)/source
	$(LLAMA)/bin/python -m pip download --quiet --no-deps --no-binary llama-cpp-python -d $(LLAMA) llama-cpp-python==0.3.38
	tar -xzf $(LLAMA)/llama_cpp_python-0.3.38.tar.gz -C $(LLAMA)/source --strip-components 1
	CMAKE_ARGS="-DLLAVA_BUILD=OFF -DCMAKE_PROJECT_llama.cpp_INCLUDE=$(CURDIR)/tests/support/llama_cpp/library_only.cmake" \
	  $(LLAMA)/bin/python -m pip install --quiet './$(LLAMA)/source[server]' gguf sentencepiece
	touch $@
