"""A stack of the first release, with open orders, upgrades to this checkout in one `sam deploy`."""

import json
import os
import shutil

import httpx
import pytest

from purvey.testing.fake_relay.client import connect_relay
from tests.deployed.build_artifacts import BuildArtifacts, add_extra_service, build_project, copy_project
from tests.deployed.deployment import RELAY_SECRETS, deploy_stack, update_stack
from tests.dev.fixtures import wait_until
from tests.release import extract_release

LARGE_TEXT = "稿" * 20_000  # stored in the bucket


@pytest.fixture(scope="session")
def release_build(tmp_path_factory):
    release, project = tmp_path_factory.mktemp("release"), tmp_path_factory.mktemp("project")
    extract_release(release)
    copy_project(project, source=release)
    add_extra_service(project, source=release)
    return build_project(project)


def build_upgraded_project(artifacts, release_build, output_directory):
    """As after `purvey upgrade`: this checkout's build, with the supplier's code unchanged."""
    ignore = shutil.ignore_patterns("ServiceLayer")
    shutil.copytree(artifacts.directory, output_directory, ignore=ignore, copy_function=os.link)
    shutil.copytree(release_build.directory / "ServiceLayer", output_directory / "ServiceLayer")
    return BuildArtifacts(output_directory)


def set_worker_enabled(deployment, is_enabled):
    deployment.get_client("lambda").update_event_source_mapping(
        UUID=deployment.stack.resources["WorkFeed"], Enabled=is_enabled
    )


def test_open_orders_finish_after_one_deploy(release_build, artifacts, tmp_path):
    with (
        deploy_stack(release_build, tmp_path) as old,
        connect_relay(f"{old.url}/relay", *RELAY_SECRETS, listen=("127.0.0.1", old.callback_port)) as relay,
        httpx.Client(
            base_url=old.url, headers={"authorization": f"Bearer {old.operator_key}"}, timeout=60
        ) as api,
    ):
        quoted, delegated, queued = orders = list(map(relay.create_order, ("async_multi", "async", "async")))
        relay.verify_binding(api.post("/api/binding-codes", json={"account": "会员一"}).json()["code"])
        assert (
            relay.invoke_action(quoted, "find_vendor", {"service": "翻译"}, account="会员一").status
            == "accepted"
        )
        relay.invoke_action(delegated, "by_hand", {"text": LARGE_TEXT})
        wait_until(lambda: quoted.valid_proposals)
        wait_until(lambda: delegated.id in api.get("/api/orders", params={"tray": "waiting"}).text)
        set_worker_enabled(old, False)
        relay.invoke_action(queued, "publish_article", {"title": "秋季新品", "body": LARGE_TEXT})
        rows = old.get_client("dynamodb").scan(TableName=old.stack.resources["Table"])["Items"]
        bodies = [json.loads(row["body"]["S"]) for row in rows if row["pk"]["S"].startswith("order#")]
        assert [(body["format"], body.get("ended_at")) for body in bodies] == [(1, None)] * 3

        new = update_stack(
            old, build_upgraded_project(artifacts, release_build, tmp_path / "build"), tmp_path
        )

        assert new.url == old.url
        assert not any(order.is_terminal for order in orders)
        set_worker_enabled(new, True)
        relay.select_proposal(quoted, quoted.valid_proposals[0]["proposal_id"])
        assert LARGE_TEXT in api.get(f"/api/orders/{delegated.id}").text
        api.post(f"/api/orders/{delegated.id}/complete", json={"output": {"text": "完成"}}).raise_for_status()
        wait_until(lambda: all(order.is_terminal for order in orders))
        assert [order.status for order in orders] == ["completed"] * 3
        article_url = queued.result["output"]["data"]["article_url"]
        assert LARGE_TEXT in httpx.get(article_url, follow_redirects=True, timeout=60).text
        wait_until(lambda: len(api.get("/api/sales").json()["sales"]) == 3)
        assert sorted(sale["id"] for sale in api.get("/api/sales").json()["sales"]) == sorted(
            order.id for order in orders
        )
