"""The suppliers in docs/recipes, tested through Market with their third parties faked."""

import re

import pytest

from purvey.backends import OpenAI
from purvey.testing import Market
from tests.backends.stub_server import StubServer, build_completion, build_usage
from tests.recipes.fixtures import RECIPES, FakeThirdParty, load_recipe


@pytest.mark.parametrize("path", sorted(RECIPES.glob("*.py")), ids=lambda path: path.stem)
def test_a_recipe_is_short_and_uses_only_the_public_surface(path):
    source = path.read_text(encoding="utf-8")
    assert len(source.splitlines()) < 60
    assert set(re.findall(r"^(?:from|import) (purvey\S*)", source, re.M)) <= {"purvey", "purvey.backends"}


def place_publish_order(submits, reviews):
    recipe = load_recipe("publisher")
    recipe.platform = FakeThirdParty(
        {
            "PUT /drafts/ORDER": [{"id": "d1"}],
            "POST /drafts/d1/publish": submits,
            "GET /jobs/j1": reviews,
            "DELETE /drafts/d1": [200],
        }
    )
    market = Market(recipe.app, secrets={"cms": "key"})
    return market, market.order("publish", title="新年", body="正文"), recipe.platform.calls


def test_publisher_submits_once_and_polls_until_the_review_completes():
    reviews = [{"status": "pending"}, 502, {"status": "live", "url": "https://cms.example.com/a/1"}]
    market, order, calls = place_publish_order([{"job": "j1"}], reviews)
    market.run()
    assert order.output == {"url": "https://cms.example.com/a/1"}
    assert calls == ["PUT /drafts/ORDER", "POST /drafts/d1/publish", *["GET /jobs/j1"] * 3]


def test_a_rejected_article_is_not_billed():
    market, order, _ = place_publish_order([{"job": "j1"}], [{"status": "rejected"}])
    market.run()
    assert order.error == {"code": "not_available", "message": "文章没有通过平台审核"}


def test_rate_limited_order_can_be_cancelled_and_its_draft_is_deleted():
    market, order, calls = place_publish_order([429], [])
    market.run(minutes=1)
    assert order.cancel() == {"status": "cancelled"}
    market.run()
    assert calls[-1] == "DELETE /drafts/d1"


def test_a_member_gets_a_discount_and_chooses_again_when_a_carrier_is_full():
    recipe = load_recipe("quotes")
    market = Market(recipe.app)
    order = market.order("ship", kg=10, address="幸福路 1 号", account="customer-7")
    market.run()
    assert [proposal["price_cents"] for proposal in order.proposals] == [2700, 3600]
    order.select("厢式货车")
    market.run()
    assert [proposal["proposal_id"] for proposal in order.proposals] == ["面包车"]
    order.select("面包车")
    market.run()
    assert order.output["number"].startswith("customer-7-") and recipe.free_vehicles["面包车"] == 4


def create_video_market(stop_status):
    recipe = load_recipe("video")
    recipe.farm = FakeThirdParty(
        {
            "POST /jobs": [{"id": "j1"}],
            "GET /jobs/j1": [{"percent": 40}, {"percent": 40}, {"percent": 100}],
            "GET /jobs/j1/video": [b"mp4"],
            "DELETE /jobs/j1": [stop_status],
        }
    )
    return Market(recipe.app)


@pytest.mark.parametrize(
    ("status", "answer", "state"), [(200, "cancelled", "cancelled"), (409, "cancel_failed", "completed")]
)
def test_the_render_farm_decides_whether_a_video_can_be_cancelled(status, answer, state):
    market = create_video_market(status)
    order = market.order("make_video", text="一只猫")
    market.run(seconds=5)
    assert order.cancel()["status"] == answer
    market.run()
    assert order.state == state


def test_video_order_on_slashx_reports_progress_and_a_persistent_file():
    market = create_video_market(409)
    run = market.chat("videos", "一只猫", wait=False)
    market.run(seconds=5)
    assert (run.cancel().status, run.poll().progress) == ("running", 0.4)
    assert run.wait().charged and run.files[0]["url"].startswith("https://supplier.test/files/")
    assert list(market.bucket.objects.values()) == [b"mp4"]


def test_the_support_chat_cites_its_pages_and_reports_real_tokens():
    recipe = load_recipe("support")
    market = Market(recipe.app)
    with StubServer() as server:
        recipe.model = OpenAI(server.url, "test")
        server.queue_response(build_completion("7 天内可以退货[1]。", usage=build_usage(31, 7)))
        run = market.chat("support", "怎么退货？")
    assert (run.text, [page["title"] for page in run.citations]) == ("7 天内可以退货[1]。", ["退货"])
    assert run.usage == {"promptTokens": 31, "completionTokens": 7, "totalTokens": 38}
    assert not market.chat("support", "今天天气如何？").charged


@pytest.mark.parametrize(
    ("review", "expected_state"),
    [
        ({"approved": True}, "completed"),
        ({"approved": False, "note": "姓名有误"}, "failed"),
        (None, "failed"),
    ],
)
def test_print_shop_prints_only_an_approved_proof(review, expected_state):
    recipe = load_recipe("print_shop")
    recipe.printer = FakeThirdParty({"POST /proofs": [b"png"], "POST /jobs": [{"tracking": "SF1"}]})
    market = Market(recipe.app, secrets={"printer": "key"})
    for points in (99, 198):
        order = market.order("print_cards", name="张三", user="张三")
        market.run()
        assert recipe.printer.calls[-1] == "POST /proofs"
        if review:
            order.staff.submit_input("review", review)
        market.run(hours=49)
        assert order.state == expected_state
        if expected_state == "completed":
            assert order.output == {"tracking_number": "SF1", "points": points}
        else:
            assert order.error["code"] == "not_available" and "POST /jobs" not in recipe.printer.calls
