import json

import pytest

APP = """\
from pydantic import BaseModel, Field
from purvey import Supplier

print("导入时的输出")
app = Supplier(name="青禾", description="写作", categories=["content"])

class Text(BaseModel):
    text: str = Field(pattern=r"{pattern}")

@app.action(title="原样返回", readonly=True)
def repeat(order, text: Text) -> Text:
    return text
"""


@pytest.fixture
def write_app(tmp_path):
    def write_app(source):
        (tmp_path / "supplier.py").write_text(source, encoding="utf-8")
        return "--app=supplier.py"

    return write_app


@pytest.mark.parametrize("url", ["https://shop.invalid/live", "https://shop.invalid/live/relay/"])
def test_the_manifest_is_all_that_is_printed_or_written(purvey, write_app, tmp_path, url):
    printed = purvey("manifest", url, write_app(APP.format(pattern=".+"))).json()
    assert printed["endpoint"]["url"] == "https://shop.invalid/live/relay"
    assert purvey("manifest", url, "--app=supplier.py", "--out", "清单.json").out == ""
    assert json.loads((tmp_path / "清单.json").read_bytes()) == printed


def test_a_manifest_that_relay_would_refuse_is_not_printed(purvey, write_app):
    result = purvey("manifest", write_app(APP.format(pattern="(?P<name>a)")))
    assert (result.code, result.out, "M-SCHEMA-1" in result.err) == (1, "", True)


@pytest.mark.parametrize(
    ("source", "expected_text"),
    [
        ("x = 1\ndef f(:\n", "supplier.py, line 2"),
        ("x = 1\nprice = {}['套餐']\n", "price = {}['套餐']\nKeyError"),
        ("import not_installed\n", "requirements.txt"),
        ("raise SystemExit(0)\n", "cannot be loaded"),
        ("if True：\n    pass\n", "Replace '：' with ':'"),
        ("price = 1\nprint(prise)\n", "Did you mean: 'price'"),
        ("application = 1\n", "no Supplier named `app`"),
        (APP.format(pattern=".").replace(", readonly=True", ""), "'repeat'"),
    ],
    ids=["syntax", "exception", "dependency", "exit", "wide-colon", "typo", "no-app", "definition"],
)
def test_app_load_error_shows_only_supplier_frames(purvey, write_app, source, expected_text):
    result = purvey("manifest", write_app(source))
    assert result.code == 2
    assert expected_text in result.err
    assert "layers/core" not in result.err
