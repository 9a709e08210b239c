# Each target installs what it lacks, then runs CMake. docs/internals/testing.md has the variables.

MODEL = HuggingFaceTB/SmolLM2-135M-Instruct
PROMPT = Why is the sky blue?
BUILD = build
PREFIX = /usr/local
JOBS = $(shell getconf _NPROCESSORS_ONLN)

# CUDA is compiled only for this machine's GPUs, from Turing on: "90", "86;89", or nothing.
GPUS := $(shell nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null \
          | tr -d . | grep -xE '7[5-9]|[89].|[1-9][0-9]{2}' | sort -u | paste -sd ';' -)
CUDA = AUTO
CONFIGURE = tools/configure.sh $(BUILD) $(CUDA) '$(GPUS)' $(CMAKE_OPTIONS)
# Some systems, such as Ubuntu 22.04, have no package of glslc.
OPTIONAL = --optional $(if $(filter Darwin,$(shell uname)),metal,vulkan)
VENV = build/venv

# These reach the program through the environment, so that quotes and dollars stay text.
override MODEL := $(value MODEL)
override PROMPT := $(value PROMPT)
export MODEL PROMPT

.PHONY: quern run installable install uninstall deb dist replicas test test-build lint clean

quern:
	@tools/install_packages.sh build $(OPTIONAL)
	@$(CONFIGURE) -DQUERN_TESTS=OFF
	@cmake --build $(BUILD) -j $(JOBS) --target quern

run: quern
	@[ ! -e $(BUILD)/no-cuda.txt ] || cat $(BUILD)/no-cuda.txt >&2
	@$(BUILD)/quern run --bits 8 --max-tokens 512 -- "$$MODEL" "$$PROMPT" </dev/null || { \
	  echo 'To run a model that is on this disk: make run MODEL=/path/to/folder-or-gguf' >&2; exit 1; }
	@printf '\nFor real work, try Gemma 4 E2B:\n  $(BUILD)/quern run gemma4:e2b\n' >&2

installable: quern
	@cmake --build $(BUILD) -j $(JOBS) --target installable

install: installable
	@packaging/install.sh install $(BUILD) '$(PREFIX)'

uninstall:
	@packaging/install.sh uninstall $(BUILD) '$(PREFIX)'

deb: installable
	@tools/install_packages.sh deb
	@cd $(BUILD) && cpack

dist:
	@tools/install_packages.sh build dist
	@JOBS=$(JOBS) packaging/dist/build.sh $(BUILD)/dist $(CMAKE_OPTIONS)

replicas: quern build/router/installed
	@build/router/bin/python deploy/replicas.py "$$MODEL" --quern $(BUILD)/quern $(OPTIONS)

build/router/installed: deploy/requirements.txt
	@tools/install_packages.sh replicas
	python3 -m venv $(@D)
	$(@D)/bin/pip install --quiet --disable-pip-version-check -r $<
	@touch $@

test-build: $(VENV)/installed
	@tools/install_packages.sh build test deb $(OPTIONAL)
	@$(CONFIGURE) -DQUERN_TESTS=ON
	@cmake --build $(BUILD) -j $(JOBS)

test: test-build
	ctest --test-dir $(BUILD) -j $(JOBS) --output-on-failure --no-tests=error
	QUERN_BUILD=$(BUILD) $(VENV)/bin/pytest -q -n auto --maxprocesses 4 --dist loadfile $(TESTS)

lint: test-build
	@tools/install_packages.sh lint
	find include src apps tests bench examples packaging -name '*.[ch]' -o -name '*.cu' -o -name '*.cuh' -o -name '*.cpp' \
	  | xargs clang-format --dry-run -Werror
	$(VENV)/bin/ruff format --check bench deploy packaging python tests tools
	$(VENV)/bin/ruff check bench deploy packaging python tests tools
	$(VENV)/bin/mypy
	run-clang-tidy -p $(BUILD) -j $(JOBS) -quiet '\.c$$' >$(BUILD)/clang-tidy.log 2>&1 \
	  || { grep -v -e '^clang-tidy' -e ' generated\.$$' $(BUILD)/clang-tidy.log; exit 1; }

$(VENV)/installed: tests/requirements.txt deploy/requirements.txt
	@tools/install_packages.sh build test deb $(OPTIONAL)
	python3 -m venv $(VENV)
	$(VENV)/bin/pip install --quiet --disable-pip-version-check -r $<
	@touch $@

clean:
	rm -rf $(BUILD)
