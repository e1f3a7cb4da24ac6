from urllib.parse import quote

from tests.dev.fixtures import wait_until
from tests.server.fixtures import OPERATOR_HEADERS


def test_a_sale_is_recorded_and_erasure_leaves_no_customer_data_on_disk(start_server, tmp_path):
    (tmp_path / "approved").touch()
    server = start_server()
    api = server.http
    api.headers.update(OPERATOR_HEADERS)
    order = server.place_order("pay_invoice", "白驼山 13712345678")
    [sale] = wait_until(lambda: api.get("/api/sales").json()["sales"])
    assert (sale["id"], sale["is_confirmed"]) == (order.id, True)
    assert order.id in api.get("/api/sales/export").text
    [row] = api.get("/api/orders", params={"q": "驼"}).json()["orders"]
    markers = ["白驼山", "13712345678", "发票内容", row["customer_id"]]

    def find_markers():
        [database] = tmp_path.rglob("purvey.sqlite3")
        data = b"".join(path.read_bytes() for path in database.parent.rglob("*") if path.is_file())
        return [marker for marker in markers if marker.encode() in data]

    assert find_markers() == markers
    assert api.delete(f"/api/customers/{quote(row['customer_id'])}").json()["file_count"] == 1
    assert find_markers() == []
    assert api.get("/api/sales").json()["sales"] == [sale]
