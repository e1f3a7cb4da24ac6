"""A supplier whose action waits for an operator to review a proof."""

from datetime import timedelta
from uuid import uuid4

from pydantic import BaseModel, Field

from purvey import Image, InputTimeoutError, Order
from tests.admin.sample_supplier import Text, create_supplier

STEPS = {"title": "印名片", "risk": "high", "timeout": timedelta(days=3), "steps": True, "rehearsal": "same"}
PROOF_URL = "https://files.test/proof.png"


class Review(BaseModel):
    approved: bool = Field(title="是否通过", examples=[True])
    note: str = Field("", title="备注")
    ticket: str = Field(default_factory=lambda: uuid4().hex, title="编号")


def create_review_supplier(model=Review, timeout=None, notify=(), catches_timeout=True):
    app = create_supplier(notify=notify)
    app.reviews = []

    @app.action(mode="async", **STEPS)
    def print_cards(order: Order, cards: Text) -> Text:
        try:
            review = order.request_input(
                "review", model, title="审核<b>样稿", parts=[Image(PROOF_URL), "<i>正面"], timeout=timeout
            )
        except InputTimeoutError:
            if not catches_timeout:
                raise
            review = None
        app.reviews.append(review)
        order.once("print", lambda: app.published.append(cards.text))
        order.sleep("dry", timedelta(seconds=5))
        return Text(text="超时" if review is None else review.model_dump_json(exclude={"ticket"}))

    @print_cards.chat(name="printer")
    def extract_cards(chat) -> Text:
        return Text(text=chat.text)

    return app
