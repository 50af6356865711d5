PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
INSTALLED := $(VENV)/.installed
# Tests run one process for each core, so each keeps to one thread.
TEST := DEBIAS_NLI_OFFLINE=1 OMP_NUM_THREADS=1 TOKENIZERS_PARALLELISM=false $(BIN)
# nbdev imports the site's processors from .ci/.
DOCS := PATH="$(BIN):$$PATH" PYTHONPATH="$(CURDIR)/.ci"

.PHONY: install hooks demo test test-slow test-site lint export docs check-site check-links check-package bench gpu-check

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or later is needed: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

hooks: install
	git config core.hooksPath .githooks

demo: install
	$(BIN)/debias-nli run --out runs/demo --overwrite

test: install
	$(TEST)/nbdev-test
	$(TEST)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal -m 'not slow'

test-slow: install
	$(TEST)/pytest --numprocesses 2 --dist loadgroup -m slow

test-site: install
	DEBIAS_NLI_SITE=_docs $(TEST)/pytest tests/test_layout.py -k _site

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

check-package: install
	.ci/check-package $(BIN)/python

bench: install
	$(BIN)/python benchmarks/speed.py --device $(or $(DEVICE),auto) $(BENCH)

gpu-check: install
	$(BIN)/python benchmarks/gpu_check.py --device $(or $(DEVICE),auto) $(CHECK)

export: install
	$(BIN)/nbdev-export

docs: export
	@command -v quarto >/dev/null || { echo 'This needs Quarto 1.9 on the PATH: install it from https://quarto.org/docs/get-started/, or with `conda install -c conda-forge quarto`'; exit 1; }
	rm -rf _proc
	$(DOCS) nbdev-readme
	$(DOCS) nbdev-docs
	$(MAKE) --jobs 2 check-site check-links

check-site:
	$(BIN)/python .ci/check_site.py _docs

check-links:
	$(BIN)/python .ci/check_links.py _docs README.md
