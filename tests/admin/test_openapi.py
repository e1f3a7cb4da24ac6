"""The order API's OpenAPI document, and Schemathesis against it."""

import schemathesis
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from schemathesis import GenerationMode
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi.checks import response_schema_conformance, status_code_conformance

from tests.admin.sample_supplier import KEYS, serve_admin_app


def test_openapi_document_has_the_stage_and_the_action_models(api):
    document = api.get("/api/openapi.json").json()
    schemathesis.openapi.from_dict(document).validate()
    assert document["servers"] == [{"url": "https://supplier.test/live"}]
    name = document["x-actions"]["design"]["proposal"]["$ref"].rpartition("/")[2]
    assert document["components"]["schemas"][name]["required"] == ["plan"]


def test_schemathesis_finds_no_server_error_and_no_undocumented_response(market, api):
    orders = [market.order("publish", text="新品")]
    market.run(crash_in="publish")
    orders += [market.order("design", brief="标志"), market.order("translate", text="你好")]
    orders += [market.order("translate", text="再见")]
    orders[-1].staff.complete({"text": "Bye"})
    checks = [not_a_server_error, status_code_conformance, response_schema_conformance]
    statuses = set()

    @settings(
        max_examples=12, derandomize=True, database=None, deadline=None,
        phases=[Phase.generate], suppress_health_check=list(HealthCheck),
    )  # fmt: skip
    @given(data=st.data())
    def check_case(base_url, cases, data):
        case = data.draw(cases)
        # Generated ids always return 404, so substitute existing ones.
        if "id" in (case.path_parameters or {}) and (order := data.draw(st.sampled_from([*orders, None]))):
            case.path_parameters["id"] = order.id
        response = case.call(base_url=base_url, headers={"Authorization": f"Bearer {KEYS['小王']}"})
        case.validate_response(response, checks=checks)
        statuses.add(response.status_code)

    with serve_admin_app(market.services) as base_url:
        schema = schemathesis.openapi.from_dict(
            api.get("/api/openapi.json").json() | {"servers": [{"url": base_url}]}
        )
        for operation in schema.get_all_operations():
            for mode in GenerationMode:
                check_case(base_url, operation.ok().as_strategy(generation_mode=mode))
    assert statuses >= {200, 204, 404, 409, 422}
