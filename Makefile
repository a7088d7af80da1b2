# Each target sets up what it needs inside the checkout. It takes Python 3.11+ (PYTHON=…) and make.
# ARGS goes to the target's command: make bench ARGS="load --runs 5".

export HF_HOME ?= $(CURDIR)/.tools/huggingface
export PATH := $(CURDIR)/.tools/conda/bin:$(PATH)

CPU := .venv
OFFICIAL := .venv-official
RAY := .venv-ray
KSERVE := .tools/kserve
# The official wheel has only GPU kernels.
ENGINE := $(if $(shell nvidia-smi -L 2>/dev/null | grep ^GPU),$(OFFICIAL),$(CPU))
PYTEST := $(CPU)/bin/python -m pytest

.PHONY: help venv test test-programs test-fast test-full test-contract test-cluster test-gpu coverage lint demo bench programs lock
.NOTPARALLEL:

help: ## List the targets
	@sed -n 's/^\([a-z-]*\):.*## \(.*\)/\1\t\2/p' Makefile | expand -t 16

venv: $(CPU)/.ready ## Create .venv, with vLLM's CPU build and this checkout

demo: $(ENGINE)/.ready ## Stage a small model from an embedded S3, serve it and ask it a question
	$(ENGINE)/bin/python -m demo $(ARGS)

# Most tests only wait for a store, so two run at once. An engine needs the machine to itself.
test: $(CPU)/.ready ## The tests that need no cluster, real engine included
	$(PYTEST) -n 2 --dist worksteal -m "not (engine or slow or cluster)" $(ARGS)
	$(PYTEST) -m "engine and not (slow or cluster)" $(ARGS)

# pytest ends with 5 if it has nothing to run.
test-programs: $(CPU)/.ready programs ## The tests that were skipped for want of MinIO, SeaweedFS or Python 3.14
	$(PYTEST) --skipped-for-programs -n 2 --dist worksteal -m "not (engine or cluster)" $(ARGS) || [ $$? = 5 ]
	$(PYTEST) --skipped-for-programs -m "engine and not cluster" $(ARGS) || [ $$? = 5 ]

test-fast: $(CPU)/.ready ## The same without engine and packaging tests
	$(PYTEST) -n 2 --dist worksteal -m "not (engine or packaging or slow or cluster)" $(ARGS)

test-full: $(CPU)/.ready ## Every test that needs no cluster, slow ones too
	$(PYTEST) -n 2 --dist worksteal -m "not (engine or cluster)" $(ARGS)
	$(PYTEST) -m "engine and not cluster" $(ARGS)

# Ray's vLLM lies between the two that run every contract test, so it gets only those of its names and flags.
RAY_CONTRACT := tests/contract/test_compat.py tests/contract/test_flags.py tests/contract/test_loader.py \
  tests/contract/test_reading_flags.py tests/server/ray/test_data_config.py tests/server/ray/test_serve_config.py \
  tests/server/ray/test_versions.py

test-contract: export VLLM_TARGET_DEVICE := cpu
test-contract: $(OFFICIAL)/.ready $(RAY)/.ready ## What we assume about vLLM and Ray, against their newest official wheels
	$(OFFICIAL)/bin/python -m pytest -m contract tests/contract $(ARGS)
	$(RAY)/bin/python -m pytest -m "not slow" $(RAY_CONTRACT) $(ARGS)

test-cluster: $(CPU)/.ready ## The tests that need a Kubernetes cluster
	$(PYTEST) -m cluster tests/cluster $(ARGS)

# With PYTHON=…, nothing is installed. It needs pytest, runai-model-streamer[s3] and this package's dependencies.
test-gpu: export PYTHONPATH := $(CURDIR):$(CURDIR)/fetcher:$(CURDIR)/server$(if $(PYTHONPATH),:$(PYTHONPATH))
test-gpu: $(if $(PYTHON),,$(ENGINE)/.ready) ## Check and time loads onto the GPUs (DEVICE=cpu: the host; SMALL=1: a tiny model)
	$(or $(PYTHON),$(ENGINE)/bin/python) -m pytest tests/gpu $(ARGS)

coverage: export COVERAGE_DIR := $(CURDIR)/.coverage-data
coverage: $(CPU)/.ready ## Branch coverage of test-full (or of TESTS=test-fast), subprocesses included
	rm -rf $(COVERAGE_DIR) && mkdir -m 1777 $(COVERAGE_DIR)
	$(MAKE) $(or $(TESTS),test-full) PYTEST="$(CPU)/bin/coverage run -m pytest"; status=$$?; \
	  $(CPU)/bin/coverage combine --quiet && $(CPU)/bin/coverage report && exit $$status

lint: $(CPU)/.ready ## ruff, mypy and import-linter
	$(CPU)/bin/ruff check
	$(CPU)/bin/ruff format --check
	$(CPU)/bin/mypy
	$(CPU)/bin/lint-imports

bench: $(ENGINE)/.ready $(OFFICIAL)/.ready $(KSERVE)/.requirements programs ## Measure against stock vLLM, s5cmd and kserve-storage
	$(ENGINE)/bin/python -m benchmarks $(ARGS)

programs: ## Install MinIO, SeaweedFS, s5cmd and Python 3.14 into .tools, unless they are on the PATH
	scripts/programs

lock: ## Rewrite requirements/*.txt (ARGS=--upgrade moves the pins)
	scripts/lock $(ARGS)

# A step of its own, so that an edit of pyproject.toml does not install vLLM again.
$(CPU)/.ready $(OFFICIAL)/.ready $(RAY)/.ready: %/.ready: %/.requirements pyproject.toml fetcher/modelstage/__init__.py
	scripts/uv pip install --python $* --no-deps --no-build-isolation --editable .
	@touch $@

$(CPU)/.requirements: scripts/environment requirements/cpu.txt requirements/torch.txt requirements/torchao.txt
	scripts/environment cpu $(@D)
	@touch $@

$(OFFICIAL)/.requirements: scripts/environment requirements/official.txt
	scripts/environment official $(@D)
	@touch $@

$(RAY)/.requirements: scripts/environment requirements/ray.txt
	scripts/environment ray $(@D)
	@touch $@

$(KSERVE)/.requirements: scripts/environment requirements/kserve.txt
	scripts/environment kserve $(@D)
	@touch $@
