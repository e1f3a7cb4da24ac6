"""A project for a server. No systemd runs here, so the tests start the commands of the installed units."""

import json
import os
import shlex
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest

from purvey_cli.emulator import find_free_port
from purvey_cli.files import read_env
from purvey_cli.scaffold import project_files
from tests.dev.fixtures import wait_until
from tests.listing.fixtures import CONTACT, assert_example_is_submitted, run_real_checks, serve_listing_api
from tests.server import proxies

SOURCE = "--source=git+https://git.invalid/purvey.git@v1"
PROJECT_NAME = "印刷 店"


@pytest.fixture
def install_root(purvey, tmp_path, monkeypatch):
    assert purvey("new", PROJECT_NAME, "--deployment-type", "server", SOURCE).code == 0
    return prepare_install_root(tmp_path, monkeypatch, Path(sys.executable).parent)


def prepare_install_root(tmp_path, monkeypatch, scripts_directory):
    """Return the file system that install.sh writes to. Its systemctl only records its arguments."""
    monkeypatch.chdir(tmp_path / PROJECT_NAME)
    (stubs := tmp_path / "stubs").mkdir()
    for name, script in {"sudo": 'exec "$@"', "systemctl": 'echo "$*" >> "$DESTDIR/systemctl.log"'}.items():
        (stubs / name).write_text(f"#!/bin/sh\n{script}\n")
        (stubs / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{stubs}:{scripts_directory}:{os.environ['PATH']}")
    monkeypatch.setenv("DESTDIR", str(tmp_path / "root"))
    return tmp_path / "root"


def run_installer(*arguments):
    return subprocess.run(["sh", "deploy/install.sh", *arguments], capture_output=True, text=True)


def start_unit(root, name, *arguments, **variables):
    lines = (root / "etc/systemd/system" / name).read_text().splitlines()
    unit = dict(line.split("=", 1) for line in lines if "=" in line)
    command = (
        unit["ExecStart"].replace("$$", "$").replace("%%", "%").replace("/usr/local", f"{root}/usr/local")
    )
    return subprocess.Popen(
        [*shlex.split(command), *arguments],
        cwd=f"{root}{unit['WorkingDirectory']}",
        env=os.environ | read_env(Path(f"{root}{unit['EnvironmentFile']}")) | variables,
    )


def test_three_commands_lead_from_nothing_to_a_submitted_listing(wheel_installation, tmp_path, monkeypatch):
    """They are `purvey new`, install.sh and `purvey publish`."""

    def run_purvey(*arguments):
        return subprocess.run(
            [wheel_installation.scripts / "purvey", *arguments], capture_output=True, text=True
        )

    monkeypatch.chdir(tmp_path)
    assert run_purvey("new", PROJECT_NAME, "--deployment-type", "server", SOURCE).returncode == 0
    install_root = prepare_install_root(tmp_path, monkeypatch, wheel_installation.scripts)
    assert run_installer("shop.invalid").returncode == 0
    assert "restart purvey.service" in (install_root / "systemctl.log").read_text()
    port, proxy_port, callback_port = (find_free_port() for _ in range(3))
    site = proxies.replace_once(
        (install_root / "etc/caddy/purvey.caddy").read_text(), {"shop.invalid": "{$PURVEY_DOMAIN}"}
    )
    urls = {
        "PURVEY_PUBLIC_URL": f"http://127.0.0.1:{proxy_port}",
        "RELAY_CALLBACK_BASE": f"http://127.0.0.1:{callback_port}",
    }
    server = start_unit(install_root, "purvey.service", "--port", str(port), **urls)
    try:
        with (
            proxies.run_caddy(site, tmp_path, proxy_port, port, scheme="http"),
            serve_listing_api(partial(run_real_checks, callback_port)) as relay,
        ):
            wait_until(lambda: proxies.is_listening(port))
            result = run_purvey("publish", "--relay-url", relay.url, *CONTACT)
            assert result.returncode == 0, result.stderr
            assert_example_is_submitted(relay, result.stdout + result.stderr)
            assert relay.only_supplier.profile["endpoint_url"] == urls["PURVEY_PUBLIC_URL"] + "/relay"

            backup = start_unit(install_root, "purvey-backup.service", STATE_DIRECTORY=str(install_root))
            findings = json.loads(run_purvey("doctor", "--data-directory", "purvey-data", "--json").stdout)[
                "findings"
            ]
            results = {(finding["check"], finding["status"]) for finding in findings}
            assert results >= {("deploy", "pass"), ("ping", "pass"), ("listing", "warn"), ("alarms", "warn")}
            assert backup.wait(60) == 0 and len(list(install_root.glob("day-[1-7].backup"))) == 1
    finally:
        server.send_signal(signal.SIGTERM)
        server.wait(60)


def test_the_installer_keeps_other_settings_and_sites(install_root, purvey, monkeypatch):
    for domain in ("", "shop。invalid", "a.invalid/relay", "a.invalid b.invalid"):
        assert "Give your domain alone" in run_installer(domain).stderr
    assert not install_root.exists()
    (install_root / "etc/caddy").mkdir(parents=True)
    (install_root / "etc/caddy/Caddyfile").write_text("blog.invalid {\n}")
    assert run_installer("https://Shop.invalid/").returncode == 0
    settings = install_root / "etc/purvey.env"
    settings.write_text(settings.read_text() + "MODEL_NAME=glm-5")
    assert run_installer().returncode == 0
    assert read_env(settings) == {"MODEL_NAME": "glm-5", "PURVEY_PUBLIC_URL": "https://shop.invalid"}
    assert settings.stat().st_mode & 0o777 == 0o600
    assert (install_root / "etc/caddy/Caddyfile").read_text() == "blog.invalid {\n}\nimport purvey.caddy\n"

    purvey("new", "../other", "--deployment-type", "server", SOURCE)
    monkeypatch.chdir("../other")
    assert "is another project" in run_installer("other.invalid").stderr


def test_an_upgrade_refreshes_the_servers_files_and_keeps_edits(install_root, purvey, monkeypatch):
    assert "deploy/install.sh" in (readme := Path("README.md").read_text()) and "sam deploy" not in readme
    assert "Nothing changed" in purvey("upgrade", SOURCE).out
    files = project_files.read_deployment_files("server")
    for name in ("deploy/Caddyfile", "deploy/purvey.service"):
        files[Path(name)] += b"# newer\n"
    Path("deploy/Caddyfile").write_text("# mine\n")
    monkeypatch.setattr(project_files, "read_deployment_files", lambda kind: {"server": files}[kind])
    result = purvey("upgrade", SOURCE, "--json").json()
    assert (result["to_merge"], result["removed"]) == (["deploy/Caddyfile"], [])
    assert "deploy/purvey.service" in result["written"] and Path("deploy/Caddyfile").read_text() == "# mine\n"


def test_an_aws_project_is_converted(purvey):
    purvey("new", ".", SOURCE)
    assert not Path("Dockerfile").exists()
    assert "sh deploy/install.sh" in purvey("upgrade", "--deployment-type", "server", SOURCE).out
    assert Path("Dockerfile").exists() and Path(".dockerignore").exists()
    assert json.loads(project_files.INSTALL_RECORD_PATH.read_text())["deployment_type"] == "server"
    with serve_listing_api(None) as relay:
        assert "Start `purvey serve`" in purvey("publish", "--relay-url", relay.url).err
