"""The supplier's actions, and the deploys that may replace them while orders are open."""

from datetime import timedelta
from functools import cache
from typing import NamedTuple

from pydantic import AliasChoices, BaseModel, Field

from purvey import Supplier
from purvey.backends import Desk, Webhook, WeCom
from tests.simulation import sample_supplier


class ActionSpec(NamedTuple):
    name: str
    mode: str
    code: str
    timeout: int = 0
    rehearsal: object = None
    hooks: tuple = ()
    eta: int = 0


_CANCEL_HOOKS = ("on_cancel", "try_cancel")
ACTION_SPECS = (
    ActionSpec("quote", "sync", "readonly", hooks=("check",)),
    ActionSpec("book", "sync", "plain", rehearsal=sample_supplier.dry_run, hooks=("check",)),
    ActionSpec("report", "async", "readonly", 600),
    ActionSpec("send", "async", "plain", 3600, hooks=("check", "on_cancel")),
    ActionSpec("courier", "async", "plain", 120, "same", _CANCEL_HOOKS),
    ActionSpec("publish", "async", "steps", 3600, sample_supplier.dry_run, _CANCEL_HOOKS),
    ActionSpec("print", "async", "steps", 60),
    ActionSpec("translate", "async", "outside", 600, sample_supplier.dry_run, eta=400),
    ActionSpec("ship", "async", "outside", 300, sample_supplier.dry_run, _CANCEL_HOOKS),
    ActionSpec("compare", "async_multi", "readonly", 300),
    ActionSpec("hire", "async_multi", "plain", 1200, sample_supplier.dry_run),
    ActionSpec("tender", "async_multi", "steps", 900, "same", _CANCEL_HOOKS),
    ActionSpec("consult", "async_multi", "outside", 900),
)
CHANGES = (
    "nothing",
    "actions removed",
    "plain and steps swapped",
    "input changed",
    "import fails",
    "once renamed",
    "field renamed",
    "field renamed, with an alias",
)
_HANDLERS = {
    "readonly": sample_supplier.run_readonly,
    "plain": sample_supplier.deliver_without_steps,
    "steps": sample_supplier.deliver_in_steps,
}


class BrokenDeployError(ImportError):
    pass


class StricterInput(sample_supplier.SampleInput):
    phone: str


class RenamedAddress(BaseModel):
    town: str = "未填"


class RenamedInput(sample_supplier.SampleInput):
    address: RenamedAddress


class AliasedAddress(BaseModel):
    town: str = Field("未填", validation_alias=AliasChoices("town", "city"))


class AliasedInput(sample_supplier.SampleInput):
    address: AliasedAddress


_INPUT_MODELS = {
    "input changed": StricterInput,
    "field renamed": RenamedInput,
    "field renamed, with an alias": AliasedInput,
}


class Release:
    def __init__(self, notifies, change="nothing"):
        self.notifies = notifies
        self.change = change

    def load_app(self, price_cents):
        if self.change == "import fails":
            raise BrokenDeployError("No module named 'cms'")
        return _build_app(self.notifies, self.change, price_cents)


@cache
def _build_app(notifies, change, price_cents):
    app = Supplier(
        "青禾内容",
        "写作与发布",
        ["content"],
        binding_url="https://shop.test/bind",
        test_accounts=["tester"],
        notify=[WeCom(key="bot")] if notifies else [],
    )
    for action_spec in ACTION_SPECS[::2] if change == "actions removed" else ACTION_SPECS:
        action = _add_action(app, action_spec, change, price_cents)
        for hook in action_spec.hooks:
            getattr(action, hook)(getattr(sample_supplier, hook))
        action.chat(name=action_spec.name)(sample_supplier.parse_chat_input)
    app.chat(name="talk")(lambda chat: "")  # chats.VirtualTimeAgent replaces its thread
    return app


def _add_action(app, action_spec, change, price_cents):
    code, multi = action_spec.code, action_spec.mode == "async_multi"
    if change == "plain and steps swapped" and action_spec.mode != "sync":
        code = {"plain": "steps", "steps": "plain"}.get(code, code)
    options = {
        "title": "服务",
        "mode": action_spec.mode,
        "input": _INPUT_MODELS.get(change, sample_supplier.SampleInput),
        "output": sample_supplier.SampleOutput,
        "needs_account": False,
        **({"readonly": True} if code == "readonly" else {"risk": "medium", "amount": price_cents}),
        **({"timeout": timedelta(seconds=action_spec.timeout)} if action_spec.timeout else {}),
        **({"eta": timedelta(seconds=action_spec.eta)} if action_spec.eta else {}),
        **({"rehearsal": action_spec.rehearsal} if action_spec.rehearsal else {}),
        **({"proposal": sample_supplier.Quote} if multi else {}),
        **({"steps": True} if code == "steps" else {}),
    }
    if code == "outside":
        by = Webhook("https://shop.test/orders", key="shop") if action_spec.hooks else Desk()
        return app.add_action(action_spec.name, by=by, **options)
    action = app.action(name=action_spec.name, **options)(
        sample_supplier.gather_proposals if multi else _HANDLERS[code]
    )
    if multi:
        action.on_select(_HANDLERS[code])
    return action
