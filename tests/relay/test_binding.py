import pytest

from purvey.markets.relay import binding
from tests.relay.envelopes import send_invoke
from tests.sample_supplier import Text, create_empty_supplier, create_job_market


def create_market(**options):
    app = create_empty_supplier(binding_url="https://example.com/bind", test_accounts=["tester"])
    return create_job_market(
        lambda order, input: Text(text=f"{order.account} {order.is_test}"), app, **options
    )[0]


def verify_code(market, code, user="u_12345678"):
    return market.send("binding.verify", relay_uid=user, code=code)


def place_order_as(market, account, number=1, user="u_12345678"):
    id = f"ord_{number:010}"
    answer = send_invoke(
        market, order_id=id, idempotency_key=id, user={"relay_uid": user, "supplier_user_ref": account}
    )
    return answer["output"]["data"]["text"] if "output" in answer else answer["error"]["code"]


@pytest.mark.parametrize(
    "typed",
    [str, str.lower, " {} \n".format, lambda code: code.replace("-", ""), lambda code: code.replace("-", "—"),
     lambda code: "".join(chr(ord(letter) + 0xFEE0) for letter in code)],
)  # fmt: skip
def test_a_code_binds_however_it_is_retyped_and_is_stored_only_as_a_hash(typed):
    market = create_market()
    code = binding.issue_code(market.services, "客户7", "青禾的客户")
    assert code[:4] not in repr(market.table.items)
    assert verify_code(market, typed(code)) == {
        "status": "bound",
        "supplier_user_ref": "客户7",
        "display_name": "青禾的客户",
    }
    assert place_order_as(market, "客户7") == "客户7 False"


def test_only_the_same_user_may_repeat_a_code():
    market = create_market()
    code = binding.issue_code(market.services, "a")
    assert verify_code(market, code) == verify_code(market, code)
    assert verify_code(market, code, "u_someone_else")["error"]["code"] == "unauthorized"


def test_code_expires_after_ten_minutes():
    market = create_market()
    fresh, stale = (binding.issue_code(market.services, "a") for _ in range(2))
    market.run(seconds=600)
    assert verify_code(market, fresh)["status"] == "bound"
    market.run(seconds=1)
    assert (
        verify_code(market, stale)["error"]["code"]
        == verify_code(market, "NO-SUCH")["error"]["code"]
        == "unauthorized"
    )


def test_an_unbound_foreign_or_revoked_account_is_unauthorized():
    market = create_market()
    verify_code(market, binding.issue_code(market.services, "a"))
    market.run(minutes=5)
    assert (
        place_order_as(market, None, 1)
        == place_order_as(market, "b", 2)
        == place_order_as(market, "a", 3, "u_someone_else")
        == "unauthorized"
    )
    assert place_order_as(market, "a", 4) == "a False"
    binding.unbind_account(market.services, "a")
    assert place_order_as(market, "a", 5) == "unauthorized"
    assert place_order_as(market, "a", 4) == "a False"  # a replay does not change


def test_an_action_that_needs_no_account_never_sees_a_revoked_one():
    market = create_market(needs_account=False)
    assert place_order_as(market, None, 1) == place_order_as(market, "revoked", 2) == "None False"


def test_a_listed_account_places_test_orders():
    assert create_market(rehearsal="same").order("job", account="tester").output == {"text": "tester True"}


def test_a_supplier_without_binding_does_not_support_it():
    assert verify_code(create_job_market()[0], "ABCD")["error"]["code"] == "not_supported"
