"""Emulates API Gateway: converts requests on the routes of template.yaml to proxy events."""

import base64
import uuid
from collections.abc import AsyncIterator, Iterable
from functools import partial
from typing import Any

from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route

from tests.lambda_emulation.functions import Function
from tests.lambda_emulation.messages import InvocationEnded, Reply, ResponseChunk, ResponseHead
from tests.lambda_emulation.runtime import Runtime

# Lambda takes an event of 6 MB, and the body travels in it as base64.
MAX_BODY_BYTES = 6 * 2**20 * 3 // 4


def build_routes(functions: Iterable[Function], runtime: Runtime) -> list[Route]:
    routes = []
    for function in functions:
        for method, resource in function.routes:
            endpoint = partial(_proxy_request, runtime, function, resource)
            path = resource.replace("+}", ":path}")
            routes += [Route(path, endpoint, methods=[method]), Route(f"{path}/", endpoint, methods=[method])]
    return sorted(routes, key=lambda route: ":path}" in route.path)


async def _proxy_request(runtime: Runtime, function: Function, resource: str, request: Request) -> Response:
    body = bytearray()
    try:
        async for chunk in request.stream():
            body += chunk
            if len(body) > MAX_BODY_BYTES:
                return JSONResponse({"message": "Request Too Long"}, 413)
    except ClientDisconnect:
        return Response(status_code=400)
    replies = runtime.invoke_function(function, _build_proxy_event(request, resource, bytes(body)))
    response: Response
    match await anext(replies):
        case ResponseHead(status=status, headers=headers):
            response = StreamingResponse(_iter_chunks(replies), status, headers)
        case InvocationEnded(result=dict(result)):
            response = _build_buffered_response(result)
        case _:
            response = JSONResponse({"message": "Internal server error"}, 502)
    return response


def _build_proxy_event(request: Request, resource: str, body: bytes) -> dict[str, Any]:
    path, query = request.scope["path"], request.query_params
    return {
        "resource": resource,
        "path": path,
        "httpMethod": request.method,
        "headers": dict(request.headers),
        "multiValueHeaders": {name: request.headers.getlist(name) for name in request.headers},
        "queryStringParameters": dict(query) or None,
        "multiValueQueryStringParameters": {name: query.getlist(name) for name in query} or None,
        "pathParameters": request.path_params or None,
        "requestContext": {
            "requestId": str(uuid.uuid4()),
            "path": path,
            "resourcePath": resource,
            "httpMethod": request.method,
            "identity": {"sourceIp": "127.0.0.1"},
        },
        "body": base64.b64encode(body).decode() if body else None,
        "isBase64Encoded": bool(body),
    }


def _build_buffered_response(result: dict[str, Any]) -> Response:
    text = result.get("body") or ""
    response = Response(
        base64.b64decode(text) if result.get("isBase64Encoded") else text, result["statusCode"]
    )
    headers = {name: [value] for name, value in (result.get("headers") or {}).items()}
    for name, values in (headers | (result.get("multiValueHeaders") or {})).items():
        for value in values if name.lower() != "content-length" else ():
            response.headers.append(name, value)
    return response


async def _iter_chunks(replies: AsyncIterator[Reply]) -> AsyncIterator[bytes]:
    async for reply in replies:
        if isinstance(reply, ResponseChunk) and reply.data:
            yield reply.data
