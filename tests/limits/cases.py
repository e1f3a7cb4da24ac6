"""Each row of docs/reference/limits.md: its constant, and for each route a function that sends `amount`."""

import json
from dataclasses import dataclass, field
from datetime import timedelta

from purvey import Result
from purvey.admin import forms
from purvey.backends import BackendError, WeCom, streams
from purvey.markets.relay import envelopes as relay_envelopes
from purvey.markets.slashx import envelopes, request
from purvey.orders import limits
from purvey.supplier import app, json_text, outputs
from purvey.supplier.errors import DefinitionError
from tests.limits.routes import Payload, SampleSupplier, build_nested_list, encode_compact
from tests.sample_supplier import create_empty_supplier


@dataclass
class Limit:
    value: int
    routes: dict = field(default_factory=dict)  # name: (send, expected substring of the rejection)

    def register_route(self, route, expected_message):
        return lambda send: self.routes.setdefault(route, (send, expected_message))


LIMITS = {}


def define_limit(row, value):
    return LIMITS.setdefault(row, Limit(value))


def pad_to_size(size, build):
    """`build(text)`, with `text` padded so that the JSON has `size` bytes."""
    return build("x" * (size - len(encode_compact(build("")))))


def build_payload(text="", **fields):
    return Payload(text=text, **fields).model_dump()


def count_values(value):
    members = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return 1 + sum(map(count_values, members))


def capture_error(function, error_type):
    try:
        function()
    except error_type as error:
        return str(error)
    return None


def run_operation(route, action, operation, body, form_fields):
    """Run `operation` on a new order through `route`: the order API or the admin form."""
    sample = SampleSupplier()
    order = sample.market.order(action)
    return (
        sample.post_api(order, operation, body)
        if route == "order API"
        else sample.submit_form(order, operation, form_fields)
    )


OPERATOR_ROUTES = ("order API", "desk")

# Requests


@define_limit("Relay request, bytes", relay_envelopes.MAX_BODY_BYTES).register_route(
    "Relay", "over the limit of 2,097,152"
)
def _(amount):
    sample = SampleSupplier()
    return sample.send_relay(
        encode_compact(pad_to_size(amount, lambda text: sample.build_envelope({}) | {"unknown": text}))
    )


@define_limit("SlashX request, bytes", request.MAX_REQUEST_BYTES).register_route("SlashX", "over 6 MB")
def _(amount):
    return SampleSupplier().send_slashx(
        encode_compact(pad_to_size(amount, lambda text: {"input": {"text": text}}))
    )


INPUT = define_limit("Order input, bytes", limits.MAX_INPUT_BYTES)


@INPUT.register_route("Relay", "over the limit of 256 KB")
def _(amount):
    sample = SampleSupplier()
    return sample.send_relay(encode_compact(sample.build_envelope(pad_to_size(amount, build_payload))))


@INPUT.register_route("SlashX", "上限 256 KB")
def _(amount):
    return SampleSupplier().send_slashx(
        encode_compact({"input": {"text": pad_to_size(amount, build_payload)["text"]}}), "job"
    )


def define_structure_limit(row, value, expected_message, build_value):
    """`build_value(amount, wrap)` returns a value for which `wrap(value)` measures exactly `amount`."""

    def build_body(amount, wrap):
        return encode_compact(wrap(build_value(amount, wrap)))

    @define_limit(row, value).register_route("Relay", expected_message)
    def _(amount):
        sample = SampleSupplier()
        return sample.send_relay(
            build_body(amount, lambda value: sample.build_envelope({}) | {"unknown": {"free": value}})
        )

    @define_limit(row, value).register_route("SlashX", expected_message)
    def _(amount):
        return SampleSupplier().send_slashx(
            build_body(amount, lambda value: {"input": {"text": "问"}, "extensions": {"free": value}})
        )

    @define_limit(row, value).register_route("order API", expected_message)
    def _(amount):
        return run_operation(
            "order API",
            "by_hand",
            "complete",
            build_body(amount, lambda value: {"output": {"free": value}}),
            {},
        )

    @define_limit(row, value).register_route("desk", expected_message)
    def _(amount):
        form_fields = build_body(amount, lambda value: value).decode()
        return run_operation("desk", "by_hand", "complete", None, {"f.output.free": form_fields})


define_structure_limit(
    "Nesting of a request, levels",
    json_text.MAX_NESTING,
    "over 64 levels",
    lambda amount, wrap: build_nested_list(amount - (0 if wrap(1) == 1 else 2)),
)
define_structure_limit(
    "Values in a request",
    json_text.MAX_VALUES,
    "over 200,000 values",
    lambda amount, wrap: [0] * (amount - count_values(wrap([]))),
)
define_structure_limit(
    "Field name in a request, bytes",
    json_text.MAX_KEY_BYTES,
    "over 256 bytes",
    lambda amount, wrap: {"k" * amount: 1},
)


@define_limit("Chat history, messages", request.MAX_HISTORY_MESSAGES).register_route(
    "SlashX", "context_rounds"
)
def _(amount):
    sample, history = SampleSupplier(), [{"role": "user", "content": {"text": "早" * 100}}] * amount
    rejection = sample.send_slashx(encode_compact({"input": {"text": "问"}, "history": history}))
    assert rejection or len(sample.received_chats[0].history) == amount
    return rejection


@define_limit("Attachments of a chat message", request.MAX_MEDIA_ITEMS).register_route(
    "SlashX", "100 at most"
)
def _(amount):
    attachment = {"url": "https://files.test/a"}
    message = {
        "images": [attachment],
        "audio": [attachment],
        "videos": [attachment],
        "attachments": [attachment] * (amount - 3),
    }
    return SampleSupplier().send_slashx(encode_compact({"input": message}))


@define_limit("SlashX ids, characters", request.MAX_ID_CHARACTERS).register_route(
    "SlashX", "256 characters at most"
)
def _(amount):
    return SampleSupplier().send_slashx(encode_compact({"input": {"text": "问"}, "userId": "户" * amount}))


# Results and proposals

RESULT = define_limit("Result, bytes", limits.MAX_OUTPUT_BYTES)
PROPOSAL = define_limit("Proposal, bytes", limits.MAX_OUTPUT_BYTES)
TOO_LARGE = "over the limit of 1,048,176"


def build_result_text(amount):
    return pad_to_size(amount, lambda text: {"data": build_payload(text)})["data"]["text"]


def build_proposal_text(amount):
    """The id has 12 characters, the length of those that the admin form generates."""
    document = pad_to_size(
        amount,
        lambda text: {"proposal_id": "p" * 12, "title": "甲", "content": {"data": build_payload(text)}},
    )
    return document["content"]["data"]["text"]


def submit_proposal(route, sample, order, index, text="", title="甲"):
    if route == "desk":
        return sample.submit_form(order, "propose", {"f.title": title, "f.data.text": text})
    return sample.post_api(order, "propose", {"id": f"{index:012}", "title": title, "data": {"text": text}})


def submit_proposals(route, texts, *, withdrawn=0, title="甲"):
    """Submit one proposal per text, the last one through `route`."""

    def add_proposals(order, _=None):
        for index, text in enumerate(texts if route == "code" else texts[:-1]):
            order.propose(f"{index:012}", title, {"text": text})
            if index < withdrawn:
                order.withdraw(f"{index:012}")

    sample = SampleSupplier(add_proposals)
    if route == "code":
        return sample.run_action("gather")
    order = sample.market.order("quoted")
    add_proposals(order.staff)
    return submit_proposal(route, sample, order, len(texts), texts[-1], title)


@RESULT.register_route("code", TOO_LARGE)
def _(amount):
    sample = SampleSupplier(lambda order, _: Payload(text=build_result_text(amount)))
    rejection = sample.run_action()
    assert len(encode_compact(sample.market.callbacks[-1])) <= 1024 * 1024  # Relay's own limit
    return rejection


for route in OPERATOR_ROUTES:

    @RESULT.register_route(route, TOO_LARGE)
    def _(amount, route=route):
        text = build_result_text(amount)
        return run_operation(
            route, "by_hand", "complete", {"output": {"text": text}}, {"f.output.text": text}
        )

    @define_limit("Failure message, characters", 2000).register_route(route, "2000")
    def _(amount, route=route):
        return run_operation(
            route, "by_hand", "fail", {"message": "错" * amount}, {"f.message": "错" * amount}
        )


for route in ("code", *OPERATOR_ROUTES):

    @PROPOSAL.register_route(route, TOO_LARGE)
    def _(amount, route=route):
        return submit_proposals(route, [build_proposal_text(amount)])

    @define_limit("Proposal title, characters", 200).register_route(route, "200")
    def _(amount, route=route):
        return submit_proposals(route, [""], title="题" * amount)

    @define_limit("Valid proposals of an order", limits.MAX_VALID_PROPOSALS).register_route(route, "50")
    def _(amount, route=route):
        return submit_proposals(route, [""] * amount)

    @define_limit("Proposals of an order, withdrawn ones included", limits.MAX_PROPOSALS).register_route(
        route, "200"
    )
    def _(amount, route=route):
        return submit_proposals(route, [""] * amount, withdrawn=amount - 2)

    @define_limit("Valid proposals together, bytes", limits.MAX_PROPOSALS_BYTES).register_route(
        route, "2.5 MB" if route == "desk" else "2,500,000"
    )
    def _(amount, route=route):
        return submit_proposals(
            route, [build_proposal_text(size) for size in (10**6, 10**6, amount - 2 * 10**6)]
        )


@define_limit("Nesting of a result, levels", json_text.MAX_RESULT_NESTING).register_route(
    "code", "over 100 levels"
)
def _(amount):
    return SampleSupplier(lambda order, _: Payload(free=build_nested_list(amount - 2))).run_action()


PARTS = define_limit("Parts of a result or proposal", outputs.MAX_PARTS)


@PARTS.register_route("code", "50")
def _(amount):
    return SampleSupplier(lambda order, input: Result(input, ["段"] * amount)).run_action()


for route in OPERATOR_ROUTES:

    @PARTS.register_route(route, "50")
    def _(amount, route=route):
        body = {"output": {}, "parts": [{"type": "text", "text": "段"}] * amount}
        links = {f"f.files.{row}:link": "https://files.test/a" for row in range(amount)}
        return run_operation(route, "by_hand", "complete", body, {"f.files": str(amount), **links})


TEXT_PART = define_limit("Text part, characters", outputs.MAX_TEXT_CHARACTERS)


@TEXT_PART.register_route("code", "200000")
def _(amount):
    return SampleSupplier(lambda order, input: Result(input, ["字" * amount])).run_action()


@TEXT_PART.register_route("order API", "200000")
def _(amount):
    body = {"output": {}, "parts": [{"type": "text", "text": "字" * amount}]}
    return run_operation("order API", "by_hand", "complete", body, {})


@define_limit("Chat answer, bytes", envelopes.MAX_RESPONSE_BYTES).register_route("code", "回答太长")
def _(amount):
    sample, run_id = SampleSupplier(), "r"
    text = pad_to_size(
        amount,
        lambda text: envelopes.build_success_envelope(
            envelopes.CorrelationIds(run_id), envelopes.Reply("x" + text)
        ),
    )
    sample.app.chat("talk")(lambda chat: text["messages"][0]["content"]["text"])
    return sample.send_slashx(encode_compact({"runId": run_id, "input": {"text": "问"}}), "talk")


@define_limit("Back end's answer, bytes", streams.MAX_RESPONSE_BYTES).register_route(
    "back end", "over 32,000,000 bytes"
)
def _(amount):
    return capture_error(lambda: streams.ResponseBody([b"x" * amount]).read_text(), BackendError)


# Steps


def run_steps(*results, name="步"):
    def execute_steps(order, input):
        for index, result in enumerate(results):
            order.step(name + str(index or ""), lambda result=result: result)
        order.sleep("then replay", timedelta(seconds=5))
        return input

    return SampleSupplier(execute_steps).run_action()


@define_limit("Steps of an order", limits.MAX_STEPS).register_route("code", "500 steps at most")
def _(amount):
    return run_steps(*range(amount - 1))


@define_limit("Step name, characters", limits.MAX_STEP_NAME_LENGTH).register_route(
    "code", "1 to 100 characters"
)
def _(amount):
    return run_steps(1, name="步" * amount)


STEP = define_limit("Step result, bytes", limits.MAX_STEP_BYTES)


@STEP.register_route("code", "over the limit of 4,000,000")
def _(amount):
    return run_steps("x" * (amount - 2))


for route in OPERATOR_ROUTES:

    @STEP.register_route(route, "over the limit of 4,000,000")
    def _(amount, route=route):
        sample = SampleSupplier(lambda order, input: order.once("publish", lambda: 1) and input)
        order, result = sample.market.order("job"), "x" * (amount - 2)
        sample.market.run(crash_in="publish")
        if route == "desk":
            return sample.submit_form(
                order, "resume", {"f.outcome": '"happened"', "f.result": json.dumps(result)}
            )
        return sample.post_api(order, "resume", {"result": result})


@define_limit("Step results together, bytes", limits.MAX_STEPS_BYTES).register_route("code", "40,000,000")
def _(amount):
    full_step_count, remainder = divmod(amount, 3_000_000)
    return run_steps(
        *(
            chr(97 + index) * (size - 2)
            for index, size in enumerate([3_000_000] * full_step_count + [remainder])
        )
    )


# Files and forms

FILE_NAME = define_limit("File name, characters", 255)


@FILE_NAME.register_route("code", "1 to 255 characters")
def _(amount):
    return SampleSupplier(lambda order, input: order.attach("名" * amount, b"1") and input).run_action()


def upload_file(name, data):
    sample = SampleSupplier()
    order = sample.market.order("by_hand")
    rejection = sample.submit_form(order, "complete", {}, {"f.files.0:upload": (name, data)})
    assert list(sample.market.bucket.objects.values()) == ([] if rejection else [data])
    return rejection


@FILE_NAME.register_route("desk", "name")
def _(amount):
    return upload_file("名" * amount, b"1")


@define_limit("Upload, bytes", forms.MAX_REQUEST_BYTES).register_route("desk", "At most 4 MB")
def _(amount):
    return upload_file("稿.pdf", b"x" * amount)


@define_limit("Rows of a list in a form", forms.MAX_ROWS).register_route("desk", "200 rows")
def _(amount):
    sample = SampleSupplier()
    order, words = sample.market.order("by_hand"), [f"词{row}" for row in range(amount)]
    form_fields = {"f.output.words": str(amount)} | {
        f"f.output.words.{row}": word for row, word in enumerate(words)
    }
    rejection = sample.submit_form(order, "complete", form_fields)
    assert rejection or order.output["words"] == words
    return rejection


# The supplier


@define_limit("Actions", app.MAX_ACTIONS).register_route("code", "100")
def _(amount):
    sample, options = (
        create_empty_supplier(),
        {"title": "查", "readonly": True, "input": Payload, "output": Payload},
    )
    add_action = lambda index: sample.action(name=f"a{index}", **options)(lambda order, input: input)  # noqa: E731
    return capture_error(lambda: list(map(add_action, range(amount))), DefinitionError)


@define_limit("Group bots", app.MAX_BOTS).register_route("code", "up to 8 bots")
def _(amount):
    return capture_error(
        lambda: create_empty_supplier(notify=[WeCom(key=f"bot{key}") for key in range(amount)]),
        DefinitionError,
    )
