"""Builds a model's tool calls, and reads the results that it was sent."""

from tests.backends.stub_server import (
    build_completion,
    build_delta,
    build_sse,
    build_usage,
)

ANSWER = build_completion("有货", usage=build_usage(20, 3))


def build_call(index, name, arguments="{}"):
    return {"index": index, "id": f"c{index}", "function": {"name": name, "arguments": arguments}}


def build_tool_response(*calls, content=None, finish="tool_calls", **fields):
    tool_calls = [build_call(index, *call) for index, call in enumerate(calls)]
    return build_sse(
        build_delta(content, finish, tool_calls=tool_calls, **fields), {"usage": build_usage(10, 2)}
    )


def get_results(request):
    return [message["content"] for message in request.body["messages"] if message["role"] == "tool"]
