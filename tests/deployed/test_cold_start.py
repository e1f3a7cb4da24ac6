"""The modules and files that the built functions load at a cold start. The benchmark measures the times."""

import json
import os
import subprocess
import sys

import pytest

from purvey.hosts.aws_lambda.cold_start import LAZY_MODULES
from tests.deployed import lambda_events

INSTRUMENTED_SCRIPT = """
import gc, json, sys, types
opened = []
sys.addaudithook(lambda event, details: opened.append(str(details[0])) if event == "open" else None)
from functions.intake import handler
result = handler(json.load(sys.stdin), types.SimpleNamespace(get_remaining_time_in_millis=lambda: 28_000))
executed = [name for name, module in sys.modules.items() if type(module) is types.ModuleType]
print(json.dumps({"result": result, "modules": executed, "opened": opened}), file=sys.stderr)
"""
FORBIDDEN_ORDER_IMPORTS = {
    *("anyio", "asyncio", "boto3", "fastapi", "httptools", "httpx", "jinja2", "s3transfer", "starlette"),
    *(
        "purvey.backends.http_backend",
        "purvey.admin",
        "purvey.markets.slashx",
        "purvey.supplier.reply",
        "purvey.engine.execution",
        "purvey.engine.worker",
    ),
    *LAZY_MODULES,
}


def run_script(artifacts, script, environ=os.environ, input=""):
    command, environ = (
        [sys.executable, "-S", "-P", "-c", script],
        {**environ, **artifacts.get_environment("intake")},
    )
    return subprocess.run(command, env=environ, input=input, capture_output=True, encoding="utf-8")


@pytest.fixture
def run_cold_start(artifacts, stack):
    """`run_cold_start(event)`: a new process's response, imported modules and opened files."""
    environ = dict(os.environ)
    stack.configure_environment(environ)
    stack.set_secrets({"RELAY_SECRET": lambda_events.RELAY_SECRET})

    def invoke_new_process(event):
        process = run_script(artifacts, INSTRUMENTED_SCRIPT, environ, json.dumps(event))
        assert process.returncode == 0, process.stderr
        report = json.loads(process.stderr.splitlines()[-1])
        return json.loads(report["result"]["body"]), set(report["modules"]), report["opened"]

    return invoke_new_process


def test_accepting_an_order_loads_no_web_framework_and_none_of_botocores_own_data(run_cold_start):
    response, modules, opened = run_cold_start(lambda_events.build_invoke_event())
    assert response["status"] == "accepted"
    assert modules & FORBIDDEN_ORDER_IMPORTS == set()
    assert [path for path in opened if "/botocore/data/" in path] == []


def test_a_poll_loads_neither_pydantic_nor_the_suppliers_code(run_cold_start):
    response, modules, _ = run_cold_start(
        lambda_events.build_envelope_event("task.poll", order_id=lambda_events.new_order_id(), task_id="没有")
    )
    assert "no such task" in response["error"]["message"]
    assert modules & {"pydantic", "service", "aws_lambda_powertools", *FORBIDDEN_ORDER_IMPORTS} == set()


@pytest.mark.parametrize(
    ("function", "forbidden_modules"),
    [
        ("courier", ["asyncio", "pydantic"]),
        ("worker", ["asyncio"]),
        ("desk", ["fastapi", "jinja2", "pydantic"]),  # a download needs none of them
        *((name, ["pydantic", "service"]) for name in ("poll", "cancel", "sweeper")),
    ],
)
def test_a_function_starts_without_what_only_others_need(artifacts, function, forbidden_modules):
    script = f"import functions.{function}, sys; print(sorted(sys.modules.keys() & {forbidden_modules}))"
    assert run_script(artifacts, script).stdout == "[]\n"


def test_a_suppliers_own_clients_have_all_of_botocore(artifacts):
    script = "import functions, boto3; print(boto3.client('ses').send_email, boto3.client('dynamodb').scan)"
    assert run_script(artifacts, script).stdout.count("<bound method") == 2


def test_lazy_modules_work_on_first_use_from_concurrent_threads(artifacts):
    script = """
import functions, boto3, importlib
from concurrent.futures import ThreadPoolExecutor
from purvey.hosts.aws_lambda.cold_start import LAZY_MODULES
def list_names(name):
    return frozenset(dir(importlib.import_module(name)))
with ThreadPoolExecutor(8) as pool:
    assert all(len(set(pool.map(list_names, [name] * 8))) == 1 for name in LAZY_MODULES)
import mimetypes, signal
waiter = boto3.client("s3").get_waiter("bucket_exists")
print(mimetypes.guess_type("a.pdf")[0], signal.SIGTERM.name, waiter.name)
"""
    process = run_script(artifacts, script)
    assert process.stdout == "application/pdf SIGTERM BucketExists\n", process.stderr


def test_garbage_collection_returns_to_normal_after_its_first_run(artifacts):
    script = """
import gc
original = gc.get_threshold()
import functions
print(gc.get_threshold() == original)
kept = [[] for _ in range(200_000)]
print(gc.get_threshold() == original, gc.isenabled(), gc.callbacks)
"""
    assert run_script(artifacts, script).stdout.split() == ["False", "True", "True", "[]"]


def test_a_suppliers_own_copy_of_a_package_is_not_hidden_by_the_layers(artifacts, tmp_path):
    (tmp_path / "jinja2").mkdir()
    for name in ("__init__", "utils"):
        (tmp_path / f"jinja2/{name}.py").write_text("whose = 'theirs'")
    script = f"import functions, sys; sys.path.insert(0, {str(tmp_path)!r}); import jinja2.utils; "
    assert (
        run_script(artifacts, script + "print(jinja2.whose, jinja2.utils.whose)").stdout == "theirs theirs\n"
    )


def test_a_suppliers_pydantic_plugins_are_loaded(artifacts, tmp_path):
    (tmp_path / "watch-1.dist-info").mkdir()
    (tmp_path / "watch-1.dist-info/entry_points.txt").write_text("[pydantic]\nwatch = math:pi")
    script = (
        f"import sys; sys.path.append({str(tmp_path)!r}); import functions, pydantic.plugin._loader as at; "
    )
    assert run_script(artifacts, script + "print(*at.get_plugins())").stdout.startswith("3.14")
