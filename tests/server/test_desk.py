from tests.admin.html_form import get_hidden_fields, sign_in
from tests.dev.fixtures import wait_until
from tests.server.fixtures import SECRETS


def test_resend_clears_the_dead_letter_and_sign_out_ends_the_session(start_server, tmp_path):
    (tmp_path / "approved").touch()
    server = start_server()
    browser = server.http
    server.relay.receiver.fail_next_callbacks(1, 403)
    order = server.place_order("pay_invoice")
    wait_until(lambda: server.read_order(order)["tray"] == "undelivered")

    sign_in(browser, SECRETS["PURVEY_OPERATOR_KEY"])
    path = f"/desk/orders/{order.id}"
    page = browser.post(f"{path}/resend", data=get_hidden_fields(browser.get(path)), follow_redirects=True)
    assert "正在重新发送" in page.text
    wait_until(lambda: server.read_order(order)["tray"] == "done")

    cookies = dict(browser.cookies)
    browser.post("/desk/sign-out")
    browser.cookies = cookies
    assert "sign-in" in browser.get("/desk").headers["location"]
