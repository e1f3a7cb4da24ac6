"""Order operations for operators and external systems, used by the order API, the admin pages and the CLI.

Each returns the updated record, or raises `NotFound`, `Refused` or `Invalid`.
"""

from collections.abc import Sequence
from typing import Any, get_args

from pydantic import BaseModel

from purvey.engine import log
from purvey.engine.dead_letters import delete_resolved_dead_letters
from purvey.engine.repository import OrderRepository
from purvey.engine.services import Services
from purvey.orders import commands, limits
from purvey.orders.commands import Command, Refused
from purvey.orders.record import Failure, Record, Value
from purvey.supplier import input_requests, outputs
from purvey.supplier.action import Action
from purvey.supplier.errors import FailCode, Invalid
from purvey.supplier.parts import Part, Result
from purvey.supplier.proposal import Proposal, encode_proposal

NO_RESULT: Any = object()  # sentinel, because None is a valid step result


class OperatorService:
    def __init__(self, services: Services, actor: str) -> None:
        self._repository = OrderRepository(services)
        self._actor = actor

    def propose(
        self,
        order_id: str,
        id: str,
        title: str,
        data: object,
        *,
        price_cents: int | None = None,
        eta_days: int | None = None,
        deliver: object = None,
        parts: Sequence[Part] = (),
    ) -> Record:
        record = self._repository.get(order_id)
        if (
            record.action_snapshot.mode != "async_multi"
            or (action := self._get_action(record)).proposal is None
        ):
            raise Refused(
                "wrong_mode", 'Only an action with mode="async_multi" takes proposals.', record.state
            )
        proposal = Proposal(id, title, _wrap_with_parts(data, parts), price_cents, eta_days)
        return self._apply_command(
            record, commands.Propose(encode_proposal(action, proposal, deliver), actor=self._actor)
        )

    def withdraw(self, order_id: str, id: str, reason: str | None = None) -> Record:
        if reason:
            _require_text("reason", reason, limits.MAX_WITHDRAW_REASON_LENGTH)
        return self._apply_command(
            self._repository.get(order_id), commands.Withdraw(id, reason, actor=self._actor)
        )

    def commit(self, order_id: str, proposal_id: str | None = None) -> Record:
        return self._apply_command(
            self._repository.get(order_id), commands.Commit(proposal_id, actor=self._actor)
        )

    def complete(
        self, order_id: str, output: object, proposal_id: str | None = None, *, parts: Sequence[Part] = ()
    ) -> Record:
        record = self._repository.get(order_id)
        result = outputs.encode_result(
            self._get_action(record).output, _wrap_with_parts(output, parts), proposal_id
        )
        return self._apply_command(record, commands.Complete(result, proposal_id, actor=self._actor))

    def fail(self, order_id: str, message: str, code: FailCode = "not_available") -> Record:
        _require_text("message", message, limits.MAX_FAILURE_MESSAGE_LENGTH)
        if code not in get_args(FailCode):
            raise Invalid("code", [("code", f"Use one of {', '.join(get_args(FailCode))}")])
        return self._apply_command(
            self._repository.get(order_id), commands.Fail(Failure(code, message), actor=self._actor)
        )

    def dispute(self, order_id: str, reason: str) -> Record:
        _require_text("reason", reason, limits.MAX_DISPUTE_REASON_LENGTH)
        return self._apply_command(
            self._repository.get(order_id), commands.Dispute(reason, actor=self._actor)
        )

    def resume(self, order_id: str, result: object = NO_RESULT, *, runs: int | None = None) -> Record:
        """Without `result`, the interrupted step is re-executed.

        `runs` is the `Record.execution_count` that the operator saw.
        """
        value = None if result is NO_RESULT else outputs.encode_value("result", result, limits.MAX_STEP_BYTES)
        return self._apply_command(
            self._repository.get(order_id), commands.Resume(value, runs, actor=self._actor)
        )

    def submit_input(self, order_id: str, name: str, data: object) -> Record:
        """Supply what `order.request_input(name, ...)` waits for. `data` is a dict or a model instance."""
        record = self._repository.get(order_id)
        if record.find_input_request(name) is None:  # the rules choose the refusal
            encoded_data = snapshot = Value.from_json(b"")
        else:
            encoded_data, snapshot = input_requests.encode_data(self.load_input_model(record, name), data)
        command = commands.SubmitInput(name, encoded_data, snapshot, actor=self._actor)
        return self._apply_command(record, command)

    def load_input_model(self, record: Record, name: str) -> type[BaseModel]:
        """`record` must have requested the input `name`."""
        self._get_action(record)
        request = record.find_input_request(name)
        if request and (model := input_requests.find_model(request)):
            return model
        self._apply_command(record, commands.RefreshInputRequest())
        message = "A deploy replaced this input's model. If the order still needs it, it asks again shortly."
        raise Refused("input_model_changed", message, record.state)

    def resend(self, order_id: str) -> Record:
        return self._resolve_dead_letters(order_id, commands.Resend(actor=self._actor))

    def dismiss(self, order_id: str) -> Record:
        """Permanently discard the dead-lettered events, and resolve the open incidents."""
        return self._resolve_dead_letters(order_id, commands.Dismiss(actor=self._actor))

    def _resolve_dead_letters(self, order_id: str, command: Command) -> Record:
        record = self._repository.get(order_id)
        updated_record = self._apply_command(record, command)
        if any(event.dead_lettered for event in record.outbox):
            delete_resolved_dead_letters(self._repository.services)
        return updated_record

    def _get_action(self, record: Record) -> Action[Any]:
        if (action := self._repository.services.load_app().actions.get(record.action)) is None:
            message = (
                f"The action {record.action!r} is no longer deployed. Deploy it again, or fail the order."
            )
            raise Refused("action_removed", message, record.state)
        return action

    def _apply_command(self, record: Record, command: Command) -> Record:
        with log.bind_order_id(record.id):
            return self._repository.apply_command(record.id, command, cached_record=record, is_fresh=True)


def _wrap_with_parts(data: object, parts: Sequence[Part]) -> object:
    return Result(data, parts) if parts else data  # type: ignore[type-var]


def _require_text(name: str, text: str, max_length: int) -> None:
    if not text.strip() or len(text) > max_length:
        raise Invalid(name, [(name, f"Must have 1 to {max_length} characters")])
