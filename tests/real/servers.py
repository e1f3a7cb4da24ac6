"""Starts the real servers that install.sh put in .tools/real, on loopback, without external calls."""

import json
import os
import signal
import subprocess
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx

from purvey_cli.emulator import find_free_port
from tests.real.workflows import build_credentials, build_workflows

TOOLS = Path(__file__).parents[2] / ".tools/real"
NODE = TOOLS / "conda/bin/node"
MODEL = "smollm2"
SECRETS = {"model": "llama-key", "openclaw": "gateway-token", "n8n": "hook-secret", "n8n-chat": "purvey:密码"}
STARTUP_TIMEOUT_SECONDS = 600


def build_environment(home, **settings):
    """Inherits no variable, so that no real key or proxy reaches a server."""
    return {
        "HOME": str(home),
        "TMPDIR": str(home),
        "PATH": f"{NODE.parent}:/usr/bin:/bin",
        "DO_NOT_TRACK": "1",
        "NODE_OPTIONS": f'--require "{Path(__file__).with_name("loopback_only.cjs")}"',
        "EXTERNAL_CALLS_LOG": str(home / "external-calls"),
        **settings,
    }


@contextmanager
def run_server(command, home, env, ready_url, ready_line=""):
    log = home / "server.log"
    with log.open("w") as output:
        process = subprocess.Popen(
            [*map(str, command)], cwd=home, env=env, stdout=output, stderr=output, start_new_session=True
        )
    try:
        deadline = time.monotonic() + STARTUP_TIMEOUT_SECONDS
        while not (is_ready(ready_url) and ready_line in log.read_text()):
            if process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"The server did not start:\n{log.read_text()[-3000:]}")
            time.sleep(0.5)
        yield
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
    external_calls_log = home / "external-calls"
    assert not external_calls_log.exists(), (
        f"The server tried to connect to {set(external_calls_log.read_text().split())}. Disable that feature."
    )


def is_ready(url):
    try:
        return httpx.get(url, trust_env=False).status_code == 200
    except httpx.TransportError:
        return False


@contextmanager
def run_llama_cpp(home, *options):
    url = f"http://127.0.0.1:{(port := find_free_port())}"
    command = [TOOLS / "conda/bin/llama-server", "--model", TOOLS / "model.gguf", "--alias", MODEL]
    command += [
        "--host",
        "127.0.0.1",
        "--port",
        port,
        "--api-key",
        SECRETS["model"],
        "--offline",
        "--no-webui",
    ]
    command += ["--threads", 1, "--parallel", 1, "--ctx-size", 8192, "--temp", 0, "--n-predict", 64, *options]
    with run_server(
        command, home, build_environment(home, OMP_NUM_THREADS="1", MKL_NUM_THREADS="1"), f"{url}/health"
    ):
        yield f"{url}/v1"


@contextmanager
def run_openclaw(home, model_url):
    url = f"http://127.0.0.1:{(port := find_free_port())}"

    def build_provider(key, model):
        models = [{"id": model, "name": model, "contextWindow": 32000, "maxTokens": 256}]
        return {"baseUrl": model_url, "apiKey": key, "api": "openai-completions", "models": models}

    providers = {
        "local": build_provider(SECRETS["model"], MODEL),
        "second": build_provider(SECRETS["model"], "second-model"),
        "locked": build_provider("wrong-key", MODEL),
    }
    config = {
        "gateway": {
            "mode": "local",
            "bind": "loopback",
            "port": port,
            "auth": {"mode": "token", "token": SECRETS["openclaw"]},
            "controlUi": {"enabled": False},
            "http": {"endpoints": {"chatCompletions": {"enabled": True}}},
        },
        "update": {"checkOnStart": False},
        "telemetry": {"enabled": False},
        "plugins": {"enabled": False},
        "tools": {"deny": ["*"]},
        "models": {"mode": "replace", "catalogRefresh": {"enabled": False}, "providers": providers},
        "logging": {"file": str(home / "openclaw.log")},
        "agents": {
            "ownership": "explicit",
            "defaults": {
                "model": {"primary": f"local/{MODEL}"},
                "skipBootstrap": True,
                "skills": [],
                "heartbeat": {"every": "0m"},
            },
            "entries": {
                "main": {},
                "sales": {"model": "second/second-model"},
                "broken": {"model": f"locked/{MODEL}"},
            },
        },
    }
    (home / ".openclaw").mkdir()
    (home / ".openclaw/openclaw.json").write_text(json.dumps(config))
    disabling_flags = (
        "NO_AUTO_UPDATE",
        "OFFLINE",
        "DISABLE_BONJOUR",
        "NO_RESPAWN",
        "SKIP_CHANNELS",
        "SKIP_CRON",
    )
    env = build_environment(home, **{f"OPENCLAW_{name}": "1" for name in disabling_flags})
    command = [NODE, TOOLS / "openclaw/node_modules/openclaw/openclaw.mjs", "gateway", "run"]
    with run_server(command, home, env, f"{url}/readyz"):
        yield url


@contextmanager
def run_n8n(home, model_url):
    url = f"http://127.0.0.1:{(port := find_free_port())}"
    disabled_features = (
        "DIAGNOSTICS",
        "VERSION_NOTIFICATIONS",
        "TEMPLATES",
        "COMMUNITY_PACKAGES",
        "VERIFIED_PACKAGES",
        "DYNAMIC_BANNERS",
        "LICENSE_AUTO_RENEW",
    )
    env = build_environment(
        home,
        N8N_LISTEN_ADDRESS="127.0.0.1",
        N8N_PORT=str(port),
        N8N_RUNNERS_BROKER_PORT=str(find_free_port()),
        N8N_DISABLE_UI="true",
        N8N_DISABLED_MODULES="mcp-registry",
        **{f"N8N_{name}_ENABLED": "false" for name in disabled_features},
    )
    program = [NODE, TOOLS / "n8n/node_modules/n8n/bin/n8n"]

    def run_cli(*arguments):
        process = subprocess.run([*program, *arguments], cwd=home, env=env, capture_output=True, text=True)
        assert process.returncode == 0, process.stdout + process.stderr

    for kind, items in (
        ("credentials", build_credentials(model_url, SECRETS)),
        ("workflow", build_workflows(MODEL)),
    ):
        (home / f"{kind}.json").write_text(json.dumps(items))
        run_cli(f"import:{kind}", f"--input={kind}.json")
    for workflow in build_workflows(MODEL):
        run_cli("publish:workflow", f"--id={workflow['id']}")
    # n8n reports readiness before its workflows are active.
    with run_server([*program, "start"], home, env, f"{url}/healthz/readiness", "Editor is now accessible"):
        yield f"{url}/webhook"
