# make llm, make gpt2-cuda, make llm MODEL=HuggingFaceTB/SmolLM2-360M-Instruct MAX_SIZE=230. See `make help`.
# From another folder, `make -f CHECKOUT/Makefile TARGET` also finds the recipes there.
# Any Python will do: it only fetches uv, which finds or fetches the one in .python-version.
PYTHON ?= python3
quoted = '$(subst ','\'',$(1))'
CHECKOUT := $(call quoted,$(shell cd "$$(dirname $(call quoted,$(strip $(MAKEFILE_LIST))))" && pwd))
BIN := .venv/bin
OLIVEPRESS := $(CHECKOUT)/$(BIN)/olivepress
DEVICES := cpu_and_mobile cuda webgpu
RECIPES := $(sort $(shell for home in $(CHECKOUT) .; do (cd "$$home" && ls -d */optimize.py recipes/*/optimize.py 2>/dev/null); done \
	| grep -v '[ :;=%$$]' | sed 's|/optimize.py||; s|.*/||'))
TARGETS := $(foreach recipe,$(RECIPES),$(addprefix $(recipe)-,$(DEVICES) cpu gpu))

# Only from make's own command line: an unrelated MODEL in the environment must not change a build.
given = $(filter command line,$(origin $(1)))
flag = $(if $(call given,$(1)),$(2)=$(call quoted,$(value $(1))))
word_of = $(if $(call given,$(1)),$(call quoted,$(value $(1))),$(2))
switch = $(if $(call given,$(1)),$(if $(filter 1 yes true,$(value $(1))),$(2)))
FLAGS = $(call flag,MODEL,--model) $(call flag,OUTPUT,--output) $(call flag,SAMPLES,--samples) \
	$(call flag,MAX_SIZE,--max-size) $(call flag,EFFORT,--effort) $(call flag,MAX_KL,--max-kl) \
	$(call flag,MAX_DROP,--max-drop)
unexport MODEL OUTPUT SAMPLES NAME FROM BUNDLE REPO ARCHIVE CSV

.PHONY: help all setup requirements new publish lint test test-slow test-webgpu bench bench-speech $(RECIPES) $(TARGETS) $(RECIPES:=-parity)

help:
	@echo "make RECIPE or RECIPE-DEVICE   build a bundle; recipes: $(RECIPES); devices: $(DEVICES)"
	@echo "    options: MODEL= OUTPUT= SAMPLES= MAX_SIZE= EFFORT= MAX_KL= MAX_DROP="
	@echo "make all                       every recipe for every device; options: EFFORT= DEVICE="
	@echo "make RECIPE-parity             rank float16 recipes; options: MODEL= SAMPLES= CSV= OVERWRITE=1"
	@echo "make new NAME= MODEL=          copy a recipe; option: FROM="
	@echo "make publish BUNDLE= REPO=     or ARCHIVE=; options: PUBLIC=1 DRY_RUN=1"
	@echo "make test | test-slow | test-webgpu | lint | bench | bench-speech | requirements"

# From outside, because in here pyenv would refuse to run any Python but that of .python-version.
setup:
	@cd / && $(PYTHON) $(CHECKOUT)/tools/install.py

# PyTorch's own CUDA libraries are left out: which of them it needs depends on its build.
requirements: setup
	$(BIN)/uv pip compile --quiet --upgrade --python .venv --universal --all-extras --group dev --no-annotate --no-header pyproject.toml > .venv/resolved.txt
	{ echo "# The tested set, from \`make requirements\`. pyproject.toml has the ranges."; \
		grep -Ev '^(nvidia-|cuda-|triton=)' .venv/resolved.txt; } > requirements.txt

$(RECIPES): %: %-cpu_and_mobile

$(TARGETS): setup
	@$(OLIVEPRESS) build $(patsubst %-$(lastword $(subst -, ,$@)),%,$@) --device $(lastword $(subst -, ,$@)) $(FLAGS)

$(RECIPES:=-parity): %-parity: setup
	@$(OLIVEPRESS) parity --recipe $* --csv $(call word_of,CSV,$*-parity.csv) $(call flag,MODEL,--model) \
		$(call flag,SAMPLES,--samples) $(call switch,OVERWRITE,--overwrite)

all: setup
	@$(OLIVEPRESS) build-all $(call flag,EFFORT,--effort) $(call flag,DEVICE,--device)

new: setup
	@$(OLIVEPRESS) new $(call word_of,NAME) $(call flag,FROM,--from) $(call flag,MODEL,--model)

publish: setup
	@$(OLIVEPRESS) publish $(call word_of,BUNDLE) $(call flag,REPO,--repo) $(call flag,ARCHIVE,--archive) \
		$(call switch,PUBLIC,--public) $(call switch,DRY_RUN,--dry-run)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

test: setup
	$(BIN)/python -m pytest -q -n 2 --dist loadfile -m "not slow and not webgpu"

test-slow: setup
	$(BIN)/python -m pytest -q -m slow

test-webgpu: setup
	@set -e; if [ -f .vulkan/env ]; then . ./.vulkan/env; fi; $(BIN)/python -m pytest -q -n 2 -m webgpu

bench: setup
	$(BIN)/python benchmarks/text.py $(call flag,MODEL,--model) $(call flag,TEXT,--text) $(call flag,SAMPLES,--samples)

bench-speech: setup
	$(BIN)/python benchmarks/speech.py $(call flag,MODEL,--model) $(call flag,SAMPLES,--clips)
