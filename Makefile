# make serve [ARGS="--port 8001"] [EXTRAS=tpu]    set up, then run `ekiden serve`
# make test [ARGS="-k cache"]                     set up, then run the tests
# make test-kernels                               test the TPU kernels' call sites and lowering, with no TPU
# make test-deploy                                test the Helm chart and Compose; docs/contributing.md says what it needs
# make lint                                       ruff, mypy, the import rules, and whether the stubs are current
# make stubs                                      generate ekiden/rpc/ from proto/
#
# An extra needs Python 3.12, so it gets an environment of its own. PYTHON=... chooses the interpreter.

VENV := .venv$(if $(EXTRAS),-$(EXTRAS))
BIN := $(VENV)/bin
INSTALL := PYTHON="$(PYTHON)" scripts/install.sh $(VENV) $(if $(EXTRAS),3.12,3.11)
COMMA := ,

.PHONY: serve test test-kernels test-deploy lint stubs

serve: $(VENV)/.installed
	@exec $(BIN)/ekiden serve $(ARGS)

test: $(VENV)/.installed-dev
	$(BIN)/pytest $(ARGS)

# The ops' other tests run too, since the extra brings a newer JAX.
test-kernels:
	$(MAKE) test EXTRAS=kernels ARGS="-m kernels --ignore tests/ekiden/ops"
	$(MAKE) test EXTRAS=kernels ARGS="-m '' tests/ekiden/ops"

test-deploy: $(VENV)/.installed-dev
	PATH="$$PATH:$(CURDIR)/.venv-deploy/bin" scripts/isolated.sh $(BIN)/pytest -m deploy tests/deploy $(ARGS)

lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python scripts/write_stubs.py --check

stubs: $(VENV)/.installed-dev
	$(BIN)/python scripts/write_stubs.py

# A stamp is written last, so the next run finishes an install that was interrupted.
$(VENV)/.installed: pyproject.toml constraints.txt
	@$(INSTALL) ".$(if $(EXTRAS),[$(EXTRAS)])"
	@touch $@

$(VENV)/.installed-dev: pyproject.toml constraints.txt
	@$(INSTALL) ".[dev$(if $(EXTRAS),$(COMMA)$(EXTRAS))]"
	@touch $@ $(VENV)/.installed
