"""Sends notifications of created, selected, waiting and held orders to the supplier's group bots."""

from urllib.parse import quote

from purvey.admin import views
from purvey.admin.order_list import summarize_input
from purvey.admin.translations import Translator
from purvey.backends.bots import Bot
from purvey.engine.bot_backlog import BacklogFullError, BotBacklog
from purvey.engine.dispatcher import (
    DeliveryResult,
    retry_or_dead_letter,
)
from purvey.engine.repository import OrderRepository
from purvey.engine.services import Services
from purvey.orders import limits
from purvey.orders.record import NOTIFICATION_PREFIX, Event, Record
from purvey.supplier.money import format_yuan


def send_notification(services: Services, record: Record, event: Event) -> DeliveryResult:
    bot = next(
        (bot for bot in services.load_app().notify if NOTIFICATION_PREFIX + bot.key == event.destination),
        None,
    )
    if not isinstance(bot, Bot):
        return DeliveryResult("obsolete", "The bot is no longer in notify=")
    if event.kind == "order.held" and not record.held:
        return DeliveryResult("obsolete", "The order is no longer held")
    if event.input_index is not None and record.input_requests[event.input_index].status != "open":
        return DeliveryResult("obsolete", "The order no longer waits for this input")
    if configuration_error := bot.find_configuration_error(services):
        return retry_or_dead_letter(event, configuration_error)
    text = _format_notification(services, record, event, Translator(bot.language))
    backlog = BotBacklog(services, bot.key, bot.limits)
    try:
        if not backlog.reserve_or_append(event.id, text):
            return DeliveryResult("delivered", "Queued for a combined message, within the bot's rate limit")
    except BacklogFullError as error:
        return DeliveryResult("retry", str(error), limits.MINUTE)
    result = bot.post_text(services, text)
    if result.retry_after:
        backlog.pause_sending(result.retry_after)
    return result


def _format_notification(services: Services, record: Record, event: Event, translator: Translator) -> str:
    """The result fits WeCom's 2,048-byte limit. The "Purvey" prefix serves bots that require a keyword."""
    repository = OrderRepository(services)
    action = services.load_app().actions.get(record.action)
    heading = translator(f"notification.{event.kind}", title=action.title if action else record.action)
    lines = [f"[Purvey] {heading}" + (f" ({translator('test')})" if record.is_test else "")]
    if event.kind == "order.held":
        # Omit `record.held`: a step name or a validator message may contain customer data.
        lines.append(translator("notification.unknown" if record.irreversible else "held.other"))
    elif event.kind == "order.selected" and event.proposal_index is not None:
        # Omit the proposal title: it is free text, so no model can mark it as personal.
        price = views.build_proposal_view(repository, record, event.proposal_index)["price_cents"]
        lines.append("" if price is None else format_yuan(price))
    lines += (
        summarize_input(repository, record, action, translator),
        f"{record.base_url}/desk/orders/{quote(record.id, safe='')}",
    )
    return "\n".join(filter(None, lines))
