import html
import json
import re
from datetime import timedelta
from typing import Annotated, Literal

import pytest
from markdown_it import MarkdownIt
from pydantic import BaseModel, Field, computed_field

from purvey import Card, Citation, File, Order, Reply, Result
from purvey.admin.downloads import serve_download
from purvey.markets.slashx.field_rows import Layout, iter_rows
from purvey.markets.slashx.order_rendering import MAX_ROWS
from purvey.supplier.markdown import render_plain_text

ASYNC = {"title": "服务", "mode": "async", "risk": "medium", "timeout": timedelta(hours=1)}
MARKDOWN = MarkdownIt().enable(["table", "strikethrough"])


class Empty(BaseModel):
    pass


class Note(BaseModel):
    text: str


class Row(BaseModel):
    count: int = Field(title="数量")


class Report(BaseModel):
    rows: list[Row] = Field(title="明细")


@pytest.fixture
def deliver_output(app, market):
    def deliver_output(output, **options):
        @app.action(**ASYNC, output=type(output.data if isinstance(output, Result) else output))
        def produce(order: Order, request: Empty):
            return output

        produce.chat(name="seller")(lambda chat: Empty())
        return market.chat("seller", "要", **options)

    return deliver_output


def download_file(market, text):
    response = serve_download(market.services, re.search(r"/files/([\w.-]+)", text)[1])
    return response.status_code, response.body


def test_labels_come_from_the_model_of_each_field(deliver_output):
    class Air(BaseModel):
        kind: Literal["air"] = Field("air", title="方式")
        code: str = Field(title="航班号")

    class Rail(BaseModel):
        kind: Literal["rail"] = Field("rail", title="方式")
        code: str = Field(title="车次")

    class Trip(BaseModel):
        code: str = Field(title="行程号", serialization_alias="tripCode")
        legs: list[Annotated[Air | Rail, Field(discriminator="kind")]] = Field(title="路段")
        by_city: dict[str, Row] = Field(title="城市")
        next: "Trip | None" = Field(None, title="返程")
        count: int = 1

        @computed_field(title="段数")
        @property
        def leg_count(self) -> int:
            return len(self.legs)

    return_trip = Trip(code="B", legs=[], by_city={})
    trip = Trip(
        code="A", legs=[Rail(code="G1"), Air(code="CA1")], by_city={"legs": Row(count=2)}, next=return_trip
    )
    lines = deliver_output(trip).text.splitlines()
    expected_rows = [
        *[("行程号", "A"), ("路段 1 · 车次", "G1"), ("路段 2 · 航班号", "CA1"), ("城市 · legs · 数量", 2)],
        *[("返程 · 行程号", "B"), ("count", 1), ("段数", 2)],
    ]
    assert {f"- **{label}**：{value}" for label, value in expected_rows} <= set(lines)


def test_money_fields_show_in_yuan(deliver_output):
    class Bill(BaseModel):
        fee_cents: int = Field(123450, title="运费（分）")
        refund_cents: int | None = Field(-5, title="退款", alias="refund")
        price_cents: list[int] = Field([100, 250], title="单价")
        extra_cents: dict[str, int] = Field({"包装": 300}, title="杂费")
        ping_fen: int = Field(95, title="评分")

    assert deliver_output(Bill()).text.splitlines() == [
        "- **运费**：¥1,234.50",
        "- **退款**：-¥0.05",
        "- **单价**：¥1.00、¥2.50",
        "- **杂费 · 包装**：¥3.00",
        "- **评分**：95",
    ]


def test_labels_of_stored_format_1_apply_at_any_depth():
    layout = Layout.from_flat_labels({"count": "数量"})
    assert list(iter_rows(layout, layout.output_indexes, {"a": [{"count": 1}]})) == [("a 1 · 数量", "1")]


@pytest.mark.parametrize(
    "text",
    [
        *["标题\n===", "标题\n--", "- - -", "3. 甲\n7) 乙", "- 甲\n+ 乙\n-", "a | b\n:- | -:", "# 甲\n> 乙"],
        *[
            "    缩进",
            "甲   乙",
            "\u3000\u3000首行\n\u3000\u3000次行",
            "*a* _b_ ~~c~~ `d` <b> &amp; \\",
            "-5\n3.14",
        ],
        *["if a:\n    b()\n```\n# c", "all:\n\tmake", "[a]: https://a.test\n[a]"],
    ],
)
def test_plain_text_is_displayed_as_written(text):
    rendered = MARKDOWN.render(render_plain_text(text))
    assert set(re.findall(r"<(\w+)", rendered)) <= {"p", "br", "pre", "code"}
    assert html.unescape(re.sub("<[^>]+>", "", rendered)).replace("\xa0", " ").rstrip("\n") == text


def test_multiline_values_keep_their_text_between_other_rows(deliver_output):
    class Files(BaseModel):
        makefile: str = "all:\n\tmake"
        steps: str = "甲\n\n2. 乙"
        last: str = "完"

    rendered = MARKDOWN.render(deliver_output(Files()).text)
    assert "<code>all:\n\tmake\n</code>" in rendered and "<p>2. 乙</p>" in rendered
    assert rendered.count("<li>") == 3


@pytest.mark.parametrize("long_runs", [True, False])
@pytest.mark.parametrize(
    "output",
    [Report(rows=[Row(count=1)] * (MAX_ROWS + 1)), Note(text="甲" + " " * 900_000 + "乙")],
    ids=["rows", "bytes"],
)
def test_result_too_large_as_markdown_is_delivered_as_a_file(deliver_output, market, output, long_runs):
    run = deliver_output(Result(output, ["说明", File("https://a.test/a.pdf", "a.pdf")]), long_runs=long_runs)
    assert run.charged and run.text.startswith("说明")
    status, body = download_file(market, run.text)
    assert status == 200 and json.loads(body)["data"] == output.model_dump()
    assert download_file(market, run.text.replace("-0-", "-1-"))[0] == 404
    assert download_file(market, re.sub(r"-0-\w{32}", "-0-" + "0" * 32, run.text))[0] == 404


def test_large_text_that_fits_stays_in_the_message(deliver_output):
    assert deliver_output(Note(text="长" * 340_000)).text == "长" * 340_000


def test_proposal_too_large_as_markdown_is_linked_and_can_be_selected(app, market):
    @app.action(**ASYNC | {"mode": "async_multi"}, proposal=Report, output=Note)
    def quote(order: Order, request: Empty):
        order.propose("a", "大", Report(rows=[Row(count=1)] * (MAX_ROWS + 1)), deliver=Note(text="好"))

    quote.chat(name="seller")(lambda chat: Empty())
    run = market.chat("seller", "要")
    assert len(json.loads(download_file(market, run.text)[1])["content"]["data"]["rows"]) == MAX_ROWS + 1
    assert run.click("选择方案 1").text == "好"


@pytest.mark.parametrize(
    "chunk",
    [
        Reply(cards=[Card(fields={"甲": "x" * 100_000})]),
        Reply(citations=[Citation("源", snippet="x" * 100_000)]),
    ],
    ids=["card", "citation"],
)
def test_rich_parts_count_towards_the_size_limit(app, market, chunk):
    yielded_counts = []

    @app.chat(stream=False)
    def endless(chat):
        for count in range(200):
            yielded_counts.append(count)
            yield chunk

    assert market.chat("endless", "全部").error_code == "ANSWER_TOO_LARGE"
    assert len(yielded_counts) == 40


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("A:方案.pdf", "A:方案.pdf"),
        ("25/26\u3000年报.pdf", "25_26 年报.pdf"),
        ("..\\a.pdf", ".._a.pdf"),
        ("data:表.pdf", "data:表.pdf"),
    ],
)
def test_attachment_name_is_not_parsed_as_a_path(app, market, name, expected):
    @app.action(**ASYNC)
    def export(order: Order, request: Empty) -> Note:
        file = order.attach(name, b"%PDF")
        return Note(text=f"{file.name} {file.mime}")

    order = market.order("export")
    market.run()
    assert order.output == {"text": f"{expected} application/pdf"}
