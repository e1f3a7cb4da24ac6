export UV := $(CURDIR)/.tools/uv/bin/uv
export SAM_CLI_TELEMETRY := 0
SAM := .tools/sam/bin/sam
# From /, so that pyenv does not look for a 3.13 that may be missing.
BUILD := cd / && python3 "$(CURDIR)/layers/build.py"

.PHONY: setup tools emulator bytecode test pytest lint demo build lock test-real simulate bench soak fuzz

setup: .venv/.installed

# The SAM CLI and the AWS emulator, which each need their own environment.
tools: $(SAM) emulator

emulator: setup
	.venv/bin/python -m purvey_cli.emulator

# The tests start many processes, which would each compile Purvey where PYTHONDONTWRITEBYTECODE is set.
bytecode: setup
	.venv/bin/python -m compileall -q layers/core cli functions

test:
	$(MAKE) --jobs 3 lint tools bytecode
	$(MAKE) pytest

# Many tests wait for servers, so four workers are needed to keep two cores busy.
pytest:
	.venv/bin/pytest --numprocesses 4 --dist loadfile --no-loadscope-reorder

lint: setup
	.venv/bin/ruff check
	.venv/bin/ruff format --check
	.venv/bin/lint-imports --no-cache
	.venv/bin/mypy

demo: setup
	.venv/bin/python -m purvey_cli.demo

build: $(SAM)
	$(SAM) build

# After a change of dependencies. The layers' pins come first, so that tests run on what is deployed.
lock:
	$(BUILD) lock
	"$(UV)" pip compile --quiet --universal --no-header --no-annotate --generate-hashes --extra cli --extra postgres --group dev \
		pyproject.toml layers/service/requirements.txt -c layers/requirements.lock -o requirements-dev.txt

.tools/uv/bin/uv:
	$(BUILD) uv

.venv/.installed: requirements-dev.txt layers/service/requirements.txt | .tools/uv/bin/uv
	"$(UV)" venv --quiet --allow-existing .venv
	"$(UV)" pip install --quiet --compile-bytecode -p .venv -r requirements-dev.txt -r layers/service/requirements.txt
	"$(UV)" pip install --quiet -p .venv --no-deps -e .
	touch $@

$(SAM): | .tools/uv/bin/uv
	"$(UV)" venv --quiet --clear .tools/sam
	"$(UV)" pip install --quiet -p .tools/sam aws-sam-cli==1.170.0

# Opt-in: installs llama.cpp, a small model, n8n and OpenClaw into .tools/real, and runs them on loopback.
test-real: setup
	tests/real/install.sh
	PURVEY_TEST_REAL=1 .venv/bin/pytest tests/real

# One seed alone prints its history. BUG applies a mutation from tests/simulation/mutations.py.
SEEDS := 1-1000
JOBS := 1
simulate: setup
	@.venv/bin/python -m tests.simulation "$(SEEDS)" --jobs "$(JOBS)" $(if $(BUG),--bug "$(BUG)")

# Prints the tables of docs/performance.md and writes .bench/results.json. PARTS="accept chat" runs only those.
bench: tools
	@.venv/bin/python -m bench $(PARTS)

# Real processes under SIGKILL: see docs/guarantees.md. TARGETS is any of sqlite, postgres and aws.
ORDERS := 5000
KILLS := 50
TARGETS := sqlite postgres aws
soak: $(if $(filter aws,$(TARGETS)),tools,setup)
	@.venv/bin/python -m tests.soak $(TARGETS) --orders "$(ORDERS)" --kills "$(KILLS)"

# Hypothesis at length, then atheris for FUZZ_SECONDS on each parser. Atheris has wheels for few platforms, so
# it stays out of the lock. What it finds is kept in .purvey/fuzz.
FUZZ_SECONDS := 120
fuzz: setup
	PURVEY_TEST_EXAMPLES=3000 .venv/bin/pytest -q tests/fuzz
	"$(UV)" pip install --quiet -p .venv --target .tools/atheris atheris==3.1.0
	@PYTHONPATH=.tools/atheris .venv/bin/python -m tests.fuzz --seconds "$(FUZZ_SECONDS)"
