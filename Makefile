PYTHON ?= python3
OLDEST_PYTHON ?= $(shell scripts/find_python.sh 3.10)
DEVICE ?= cpu
VENV ?= .venv
BIN := $(VENV)/bin

ifeq ($(shell echo $(DEVICE) | tr A-Z a-z),gpu)
# The demo is a check of the user's own Paddle, if this Python has a GPU build and this package.
OWN_GPU := $(shell $(PYTHON) -c "import msgspec, paddle, paddlenlp; print(paddle.is_compiled_with_cuda())" 2>/dev/null | tail -n 1)
DEMO_ENV := $(if $(filter True,$(OWN_GPU)),,.venv-gpu/.installed)
DEMO_PYTHON := $(if $(DEMO_ENV),.venv-gpu/bin/python,$(PYTHON))
else
DEMO_ENV := $(VENV)/.installed
DEMO_PYTHON := $(BIN)/python
endif

.PHONY: demo bench bench-scale soak test test-device test-hosts test-install test-kills test-long test-moves test-quick
.PHONY: bench-average bench-device bench-growth bench-streams demo-job test-device-sample lint lock lock-hosts

demo: $(DEMO_ENV)
	$(DEMO_PYTHON) llm_examples/demo.py --device "$$DEVICE" $(if $(value TEXT),--text "$$TEXT")
export DEVICE

demo-job: .venv-paddleformers/.installed
	.venv-paddleformers/bin/pip install --quiet --no-deps --force-reinstall .
	.venv-paddleformers/bin/python llm_examples/formers/make_inputs.py demo_output/job
	cd demo_output/job && ../../.venv-paddleformers/bin/paddle-resume train ../../llm_examples/formers/sft.yaml

test: $(VENV)/.installed
	$(BIN)/python -m pytest -n 2 --dist loadfile -m "not long"

test-long: $(VENV)/.installed
	$(BIN)/python -m pytest -n 2 --dist loadfile -m long

test-kills: $(VENV)/.installed
	EVERY_KILL=1 $(BIN)/python -m pytest -rP tests/durable/test_kills.py tests/durable/test_snapshot_kills.py tests/durable/test_rollback_kills.py tests/durable/test_restarts.py

test-moves: $(VENV)/.installed
	EVERY_MOVE=1 $(BIN)/python -m pytest tests/elastic/test_layouts.py

# A real device needs the user's own Paddle, and its ranks take the devices one test at a time.
ifeq ($(filter-out cpu CPU,$(DEVICE)),)
test-device: $(VENV)/.installed
	$(BIN)/python -m pytest -n 2 tests/device
else
test-device:
	$(PYTHON) -m pytest tests/device
endif

test-device-sample: $(VENV)/.installed
	$(BIN)/python -m pytest -n 2 tests/device -m "not long"

test-hosts: $(VENV)/.installed .venv-paddlenlp2/.installed .venv-paddleformers/.installed
	scripts/test_hosts.sh $(VENV) .venv-paddlenlp2 .venv-paddleformers

test-install:
	scripts/test_install.sh $(PYTHON)

SEED ?= 0
soak: $(VENV)/.installed
	$(BIN)/python -m tests.soak --seed $(SEED)

bench: $(VENV)/.installed .venv-paddleformers/.installed
	$(BIN)/python benchmarks/bench.py

bench-growth: $(VENV)/.installed
	$(BIN)/python -m benchmarks.growth
	$(BIN)/python -m benchmarks.loader

bench-streams: .venv-paddleformers/.installed
	.venv-paddleformers/bin/python -m benchmarks.streams

bench-average: $(VENV)/.installed
	PYTHONPATH=. $(BIN)/python benchmarks/average.py

bench-device: $(VENV)/.installed
	$(BIN)/python -m benchmarks.device

bench-scale: $(VENV)/.installed
	$(BIN)/python benchmarks/scale.py

test-quick: $(VENV)/.installed
	$(BIN)/python -m pytest $$(grep -rl '^pytestmark = pytest.mark.quick' tests)

lint: $(VENV)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(VENV)/.installed: requirements-dev.lock pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint requirements-dev.lock --editable ".[cpu,dev]"
	touch $@

.venv-gpu/.installed: pyproject.toml
	$(PYTHON) -m venv .venv-gpu
	.venv-gpu/bin/pip install --quiet --editable ".[gpu]" "paddlepaddle-gpu>=3" || \
		{ echo "Paddle 3 for GPUs is not on PyPI. Set PIP_EXTRA_INDEX_URL to Paddle's index for your CUDA version."; exit 1; }
	touch $@

# The other hosts. PaddleNLP 2.8 also stands for the oldest Python.
paddlenlp2_PYTHON = $(OLDEST_PYTHON)
paddlenlp2_PADDLE = 2.6.2
paddleformers_PYTHON = $(PYTHON)
paddleformers_PADDLE = 3.3.1
install_host = $($*_PYTHON) -m venv --clear .venv-$* && \
	.venv-$*/bin/pip install --quiet $(1) ".[$*]" paddlepaddle==$($*_PADDLE) hypothesis psutil pytest

.venv-%/.installed: requirements-%.lock pyproject.toml
	$(call install_host,--constraint $<)
	touch $@

lock-hosts: lock-paddlenlp2 lock-paddleformers

lock-%:
	$(call install_host)
	{ echo "# Written by make lock-hosts."; .venv-$*/bin/pip list --format freeze --exclude paddle_resume --exclude pip --exclude setuptools; } > requirements-$*.lock

lock:
	$(PYTHON) -m venv --clear .venv-lock
	.venv-lock/bin/pip install --quiet --editable ".[cpu,dev]"
	{ echo "# Written by make lock, on Python 3.11."; .venv-lock/bin/pip list --format freeze --exclude-editable --exclude pip --exclude setuptools; } > requirements-dev.lock
	rm -r .venv-lock
