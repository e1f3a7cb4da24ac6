"""Sends action.invoke envelopes that `Market.order` cannot build."""


def build_envelope(**changes):
    return {
        "order_id": "ord_0123456789",
        "idempotency_key": "ord_0123456789",
        "action": "job",
        "manifest_version": 1,
        "input": {"text": "你好"},
        "user": {"relay_uid": "u_12345678", "supplier_user_ref": None},
        **changes,
    }


def send_invoke(market, **changes):
    return market.send("action.invoke", **build_envelope(**changes))
