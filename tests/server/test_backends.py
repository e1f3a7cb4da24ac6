from tests.backends.stub_server import StubServer
from tests.backends.tool_calls import ANSWER, build_tool_response, get_results
from tests.dev.fixtures import wait_until
from tests.server.fixtures import SECRETS, create_server_starter

SERVICE = """
from purvey import Chat, Supplier
from purvey.backends import OpenAI

app = Supplier(name="小店", description="测试", categories=["content"])

async def get_user_id(chat: Chat) -> str:
    return chat.user_id

model = OpenAI("{url}", "glm-5", readonly_tools=[get_user_id])

@app.chat()
async def support(chat: Chat):
    for chunk in model.chat(chat):
        yield chunk
"""


def test_an_async_agent_calls_a_tool_and_an_empty_balance_is_reported(tmp_path):
    with StubServer() as model:
        model.queue_response(build_tool_response(("get_user_id",)))
        model.queue_response(ANSWER)
        model.queue_response("{}", status=402)
        (tmp_path / "service.py").write_text(SERVICE.format(url=model.url), encoding="utf-8")
        with create_server_starter(tmp_path) as start_server:
            server = start_server()

            def send_message(run_id):
                request = {
                    "schemaVersion": "slashx.request.v1",
                    "event": "user_message",
                    "runId": run_id,
                    "conversationId": "c1",
                    "userId": "u1",
                    "input": {"text": "有货吗"},
                }
                headers = {"authorization": f"Bearer {SECRETS['SLASHX_BOT_TOKEN']}"}
                return server.http.post("/slashx/support/json", json=request, headers=headers).json()

            assert send_message("r1")["messages"][0]["content"]["text"] == "有货"
            assert get_results(model.requests[1]) == ["u1"]
            assert "error" in send_message("r2")
            wait_until(lambda: "account is out of credit" in server.log)
