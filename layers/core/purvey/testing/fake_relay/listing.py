"""Relay's listing API, as an ASGI app. A test acts as the account's owner and as Relay's reviewer."""

import re
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from secrets import token_hex

from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from purvey.testing.fake_relay.json_types import Json

MAX_SUPPLIERS = 10
_REQUIRED_FIELDS = {
    "name": 100,
    "description": 200,
    "endpoint_url": 2000,
    "contact_name": 100,
    "contact_email": 254,
}
_ROUTE = re.compile(r"suppliers/(?P<id>\w+)(?P<manifest>/manifest(/(?P<version>\d+)/(?P<operation>\w+))?)?")


@dataclass
class ManifestVersion:
    manifest: Json
    sample_inputs: Json
    status: str = "draft"
    review_note: str | None = None
    run: Json | None = None
    checks: list[Json] = field(default_factory=list)
    passed: bool = False


@dataclass
class ListedSupplier:
    id: str
    profile: Json
    secret: str = field(default_factory=lambda: f"whsec_{token_hex(16)}")
    status: str = "pending"
    versions: list[ManifestVersion] = field(default_factory=list)


type CheckRunner = Callable[[ListedSupplier, ManifestVersion, str | None], list[Json]]


def build_error(http_status: int, code: str, **details: object) -> Response:
    return JSONResponse({"error": {"code": code, "message": code.replace("_", " "), **details}}, http_status)


class FakeListingApi:
    """`run_checks(supplier, version, binding_code)` is the online check. It runs on a thread."""

    def __init__(self, run_checks: CheckRunner) -> None:
        self.run_checks = run_checks
        self.suppliers: dict[str, ListedSupplier] = {}
        self.tokens: set[str] = set()
        # By device code: "approved", or the error that the token call returns.
        self.devices: dict[str, str] = {}
        self.policy_errors: list[Json] = []
        self.run_count = 0
        self.interval_seconds = 5.0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        body = await request.json() if await request.body() else {}
        response = await run_in_threadpool(self.handle_request, request, body)
        await response(scope, receive, send)

    def handle_request(self, request: Request, body: Json) -> Response:
        route = (request.method, request.url.path.removeprefix("/v1/listing/"))
        if route == ("POST", "device"):
            return self._create_device(f"{request.base_url}device")
        if route == ("POST", "token"):
            return self._exchange_device_code(body["device_code"])
        if request.headers.get("authorization", "").removeprefix("Bearer ") not in self.tokens:
            return build_error(401, "unauthorized")
        if route == ("GET", "me"):
            return JSONResponse({"scope": "listing"})
        if route == ("GET", "suppliers"):
            return JSONResponse({"suppliers": list(map(_summarize_supplier, self.suppliers.values()))})
        if route == ("POST", "suppliers"):
            return self._register_supplier(body)
        if (path := _ROUTE.fullmatch(route[1])) and (supplier := self.suppliers.get(path["id"])):
            version = dict(enumerate(supplier.versions, 1)).get(int(path["version"] or 0))
            match request.method, path["operation"] or path["manifest"]:
                case "GET", None:
                    return JSONResponse(_describe_supplier(supplier))
                case "PUT", "/manifest":
                    return self._save_manifest(supplier, body)
                case "POST", "conformance" if version:
                    return self._start_run(supplier, version, body.get("binding_code"))
                case "GET", "conformance" if version:
                    report = {"checks": version.checks} if version.checks else None
                    return JSONResponse({"run": version.run, "passed": version.passed, "report": report})
                case "POST", "submit" if version:
                    return self._submit_version(supplier, version)
        return build_error(404, "not_found")

    def _create_device(self, verification_uri: str) -> Response:
        device_code, user_code = token_hex(16), token_hex(4).upper()
        self.devices[device_code] = "authorization_pending"
        links = {
            "verification_uri": verification_uri,
            "verification_uri_complete": f"{verification_uri}?code={user_code}",
        }
        timing = {"expires_in": 600, "interval": self.interval_seconds}
        return JSONResponse({"device_code": device_code, "user_code": user_code, **links, **timing})

    def _exchange_device_code(self, device_code: str) -> Response:
        if (state := self.devices.get(device_code, "invalid_grant")) != "approved":
            interval = {"interval": self.interval_seconds + 5} if state == "slow_down" else {}
            return JSONResponse({"error": state, **interval}, 400)
        self.devices[device_code] = "invalid_grant"
        self.tokens.add(token := f"rlt_{token_hex(16)}")
        return JSONResponse(
            {"access_token": token, "token_type": "Bearer", "expires_in": 90 * 86400, "scope": "listing"}
        )

    def _register_supplier(self, body: Json) -> Response:
        if fields := {
            name: f"1 to {limit} characters"
            for name, limit in _REQUIRED_FIELDS.items()
            if not 0 < len(body.get(name, "")) <= limit
        }:
            return build_error(400, "invalid_input", fields=fields)
        for other in self.suppliers.values():
            if (
                other.status != "closed"
                and other.profile["name"].strip().lower() == body["name"].strip().lower()
            ):
                return build_error(409, "name_taken", supplier_id=other.id)
        if len(self.suppliers) >= MAX_SUPPLIERS:
            return build_error(409, "limit")
        supplier = ListedSupplier(f"sup_{token_hex(4)}", body)
        self.suppliers[supplier.id] = supplier
        return JSONResponse(
            _summarize_supplier(supplier) | {"secret": supplier.secret, "console_url": "/console"}, 201
        )

    def _save_manifest(self, supplier: ListedSupplier, body: Json) -> Response:
        version, versions = ManifestVersion(body["manifest"], body["sample_inputs"]), supplier.versions
        if issues := [
            {"path": f"/{action['name']}/{name}", "message": "is required"}
            for action in version.manifest["actions"]
            for name in action["input"].get("required", [])
            if name not in version.sample_inputs.get(action["name"], [name])
        ]:
            return JSONResponse({"errors": [], "input_issues": issues}, 422)
        result: Json = {"saved": False, "unchanged": True}
        contents = [(item.manifest, item.sample_inputs) for item in (*versions[-1:], version)]
        if not (versions and body.get("skip_if_same") and contents[0] == contents[1]):
            if versions and versions[-1].status == "draft":
                versions.pop()  # a run in progress then updates a discarded version
            versions.append(version)
            result = {"saved": True, "unchanged": False, "warnings": [], "policy_errors": self.policy_errors}
        return JSONResponse(result | {"version": len(versions), "status": versions[-1].status})

    def _start_run(
        self, supplier: ListedSupplier, version: ManifestVersion, binding_code: str | None
    ) -> Response:
        def run_checks() -> None:
            try:
                version.checks = self.run_checks(supplier, version, binding_code)
            except Exception as error:
                version.run = {"status": "failed", "message": repr(error)}
            else:
                version.passed |= not any(map(_blocks_submission, version.checks))
                version.run = {"status": "done"}

        if version.run == {"status": "running"}:
            return build_error(409, "already_running")
        self.run_count += 1
        version.run = {"status": "running"}
        threading.Thread(target=run_checks, daemon=True).start()
        poll_url = f"/v1/listing/suppliers/{supplier.id}/manifest/{len(supplier.versions)}/conformance"
        return JSONResponse(
            {"run_id": f"run_{self.run_count}", **version.run, "poll_url": poll_url, "retry_after": 3}, 202
        )

    def _submit_version(self, supplier: ListedSupplier, version: ManifestVersion) -> Response:
        refusals = {
            "already_pending": any(item.status == "pending_review" for item in supplier.versions),
            "not_draft": version.status != "draft",
            "policy": bool(self.policy_errors),
            "not_green": not version.passed,
            "endpoint_mismatch": version.manifest["endpoint"]["url"] != supplier.profile["endpoint_url"],
        }
        if code := next((code for code, applies in refusals.items() if applies), None):
            return build_error(409, code)
        version.status = "pending_review"
        return JSONResponse({"submitted": True, "launched": False})


def _blocks_submission(check: Json) -> bool:
    is_required = check["id"].startswith("invoke.") or check["id"] == "binding.verify"
    return bool(check["status"] == "fail" or (is_required and check["status"] == "skip"))


def _summarize_supplier(supplier: ListedSupplier) -> Json:
    return {"supplier_id": supplier.id, "name": supplier.profile["name"], "status": supplier.status}


def _describe_supplier(supplier: ListedSupplier) -> Json:
    statuses = [version.status for version in supplier.versions]
    latest_status = statuses[-1] if statuses else "draft"
    review_state = {"draft": "todo", "pending_review": "wait", "active": "ok", "rejected": "bad"}[
        latest_status
    ]
    return {
        "supplier": _summarize_supplier(supplier),
        "live": "active" in statuses,
        "checklist": [
            {"label": "注册供应商", "detail": supplier.profile["name"], "state": "ok"},
            {"label": "人工审核", "detail": latest_status, "state": review_state},
        ],
        "versions": [
            {"version": number, "status": version.status, "review_note": version.review_note}
            for number, version in enumerate(supplier.versions, 1)
        ],
    }
