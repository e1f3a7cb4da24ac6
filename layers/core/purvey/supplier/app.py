"""The supplier: its actions and its chat agents."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from datetime import timedelta
from typing import Any, Unpack

from msgspec import Struct

from purvey.orders import limits
from purvey.supplier import manifest_rules
from purvey.supplier.action import Action
from purvey.supplier.backend import Backend, ExternalBackend, Notifier
from purvey.supplier.errors import DefinitionError
from purvey.supplier.options import Options, validate_concurrency_limit
from purvey.supplier.secrets import read_secret
from purvey.supplier.signatures import Function, validate_signature

MAX_ACTIONS = 100  # Relay's limit
MAX_BOTS = 8


class Agent(Struct, frozen=True):
    """A SlashX endpoint. `function` answers a `Chat`, or turns it into the input of `action`."""

    name: str
    function: Function
    action: Action[Any] | None = None
    billed_by_token: bool = False
    stream: bool = True
    actions: Mapping[str, Action[Any]] = {}  # those that `chat.create_order` may name


class Supplier:
    def __init__(
        self,
        name: str,
        description: str,
        categories: Sequence[str],
        *,
        locale: str = "zh-CN",
        region: str | None = None,
        binding_url: str | None = None,
        binding_instructions: str | None = None,
        test_accounts: Collection[str] = (),
        max_concurrency: int | None = None,
        max_concurrent_orders: int | None = None,
        notify: Sequence[Notifier | ExternalBackend] = (),
        retention_period: timedelta = timedelta(seconds=limits.RETENTION_SECONDS),
        relay_fee_percent: float = 3,
    ) -> None:
        self.name = name
        self.binding_url = binding_url
        self.max_concurrency = max_concurrency
        self.max_concurrent_orders = validate_concurrency_limit("Supplier", max_concurrent_orders)
        self.actions: dict[str, Action[Any]] = {}
        self.agents: dict[str, Agent] = {}
        binding = manifest_rules.omit_none(help_url=binding_url, instructions=binding_instructions)
        self.manifest_entry = manifest_rules.omit_none(
            name=name,
            description=description,
            locale=locale,
            categories=categories,
            region=region,
            user_binding="token" if binding_url else "none",
            binding=binding or None,
        )
        self._validate_manifest_entry()
        if isinstance(test_accounts, str) or not all(isinstance(account, str) for account in test_accounts):
            raise DefinitionError('Supplier: test_accounts is a list of account ids, such as ["tester"].')
        self.test_accounts = frozenset(test_accounts)
        self.notify, self.webhook = _split_subscribers(notify)
        self.retention_seconds = _convert_retention_period(retention_period)
        self.fee_basis_points = _convert_fee_percent(relay_fee_percent)

    def action[F: Function](
        self, function: None = None, /, *, name: str | None = None, **options: Unpack[Options]
    ) -> Callable[[F], Action[F]]:
        """Register an action implemented by a function `(order, input) -> output`."""
        if function is not None:
            function_name = getattr(function, "__name__", function)
            raise DefinitionError(
                f'Action {function_name!r}: write @app.action(title="...", ...), with named options.'
            )
        return lambda function: self._register_action(
            Action(self, _resolve_name(name, function), options, function, None)
        )

    def add_action(
        self, name: str, *, by: Backend | ExternalBackend, **options: Unpack[Options]
    ) -> Action[Any]:
        """Register an action that a backend, an operator or an external system executes."""
        if not isinstance(by, Backend | ExternalBackend):
            raise DefinitionError(f"Action {name!r}: by= takes a backend, such as Desk() or OpenAI(...).")
        return self._register_action(Action(self, name, options, None, by))

    def chat[F: Function](
        self, name: str | None = None, *, billed_by_token: bool = False, stream: bool = True
    ) -> Callable[[F], F]:
        """Answer SlashX chats with a function `(chat)`. A generator streams."""
        if callable(name):  # used without parentheses
            return self.chat()(name)

        def register_agent(function: F) -> F:
            self.add_agent(name, function, billed_by_token=billed_by_token, stream=stream)
            return function

        return register_agent

    def add_chat(self, name: str, *, by: Backend, billed_by_token: bool = False, stream: bool = True) -> None:
        if not isinstance(by, Backend):
            raise DefinitionError(
                f"Agent {name!r}: by= takes a model, agent or workflow, such as OpenAI(...). "
                "To offer an operator's work in chat, add an action and use @action.chat."
            )
        self.add_agent(name, by.chat, billed_by_token=billed_by_token, stream=stream)

    def validate_definitions(self) -> None:
        """Raise the `DefinitionError`s that can be found only after the app's module has been imported."""
        for action in self.actions.values():
            action.validate_hooks()

    def secret(self, name: str) -> str:
        """Return the entry `name` of the stack's secret."""
        return read_secret(name)

    def add_agent(self, name: str | None, function: Function, **settings: Any) -> None:
        agent = Agent(_resolve_name(name, function), function, actions=self.actions, **settings)
        owner = f"Agent {agent.name!r}"
        if not re.fullmatch(r"[A-Za-z0-9_-]{1,64}", agent.name):
            hint = "up to 64 letters, digits, - and _. Rename it or pass name=."
            raise DefinitionError(f"{owner}: the name is part of its URL, so it is {hint}")
        if agent.name in self.agents:
            raise DefinitionError(f"{owner}: there are two of this name. Rename one or pass name=.")
        validate_signature(owner, "the function", function, "chat", allow_generator=agent.action is None)
        self.agents[agent.name] = agent

    def _register_action[F: Function](self, action: Action[F]) -> Action[F]:
        if action.name in self.actions:
            raise DefinitionError(
                f"Action {action.name!r}: there are two of this name. Rename one or pass name=."
            )
        if len(self.actions) >= MAX_ACTIONS:
            raise DefinitionError(
                f"Action {action.name!r}: Relay's limit is {MAX_ACTIONS} actions. Remove one."
            )
        self.actions[action.name] = action
        return action

    def _validate_manifest_entry(self) -> None:
        if finding := manifest_rules.check_structure(self.manifest_entry, manifest_rules.SupplierEntry):
            if finding.path.startswith("/binding") and "instructions" not in finding.path:
                raise DefinitionError("Supplier: binding_url is the https:// URL of your binding code page.")
            raise DefinitionError(f"Supplier: invalid {finding.path[1:] or 'definition'}. {finding.message}.")
        if self.max_concurrency is not None and self.max_concurrency not in range(1, 1001):
            raise DefinitionError("Supplier: max_concurrency is an integer from 1 to 1000.")


def _split_subscribers(notify: object) -> tuple[tuple[Notifier, ...], ExternalBackend | None]:
    members = notify if isinstance(notify, list | tuple) else [None]
    bots = tuple(member for member in members if isinstance(member, Notifier))
    webhooks = [member for member in members if isinstance(member, ExternalBackend) and member.webhook]
    if len(bots) + len(webhooks[:1]) != len(members):
        raise DefinitionError(
            'Supplier: notify is a list of group bots, such as [WeCom(key="wecom")], and at most one Webhook.'
        )
    if not len(bots) == len({bot.key for bot in bots}) <= MAX_BOTS:
        raise DefinitionError(f"Supplier: notify takes up to {MAX_BOTS} bots, each with its own key.")
    return bots, next(iter(webhooks), None)


def _convert_retention_period(period: object) -> int:
    minimum, maximum = limits.MIN_RETENTION_SECONDS, limits.MAX_RETENTION_SECONDS
    if not isinstance(period, timedelta) or not minimum <= period.total_seconds() <= maximum:
        raise DefinitionError(
            f"Supplier: retention_period is a timedelta of {minimum // limits.DAY} days (Relay's minimum) to "
            f"{maximum // limits.DAY} days, such as timedelta(days=90); got {period!r}."
        )
    return int(period.total_seconds())


def _convert_fee_percent(percent: object) -> int:
    if (
        isinstance(percent, bool)
        or not isinstance(percent, int | float)
        or not 0 <= percent <= 100
        or round(percent, 2) != percent
    ):
        raise DefinitionError(
            "Supplier: relay_fee_percent is a number from 0 to 100 with at most two decimals, "
            f"such as 2.5 for 2.5 %; got {percent!r}."
        )
    return round(percent * 100)


def _resolve_name(name: str | None, function: Function) -> str:
    return str(getattr(function, "__name__", "") if name is None else name)
