"""Account binding: one-time codes, and which Relay users may act for an account."""

import hashlib
import unicodedata
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import msgspec
from msgspec import Struct

from purvey.engine import conditional_writes
from purvey.engine.ports import Conflict, Item, Unavailable
from purvey.engine.serialization import compute_customer_key
from purvey.engine.services import Services
from purvey.supplier.errors import Invalid

LINK_KEY_PREFIX = "binding#"  # maps a Relay user to an account item, for erasure
CODE_TTL_SECONDS = 600
_ALPHABET = "23456789ABCDEFGHJKMNPQRSTUVWXYZ"  # omits the ambiguous characters 0, 1, I, L and O
_CACHE_TTL_SECONDS = 60  # the maximum time for which a revoked binding is still accepted
_MAX_CACHED_BINDINGS = 10_000
_MAX_USERS_PER_ACCOUNT = 100
_MAX_WRITE_ATTEMPTS = 10


class BindingCode(Struct, omit_defaults=True):
    account: str
    display_name: str
    used_by: str | None = None


def issue_code(services: Services, account: str, display_name: str | None = None) -> str:
    if not account.strip() or len(account) > 256:
        raise Invalid("account", [("account", "Write from 1 to 256 characters")])
    characters = "".join(services.random.choices(_ALPHABET, k=8))
    stored = BindingCode(account, (display_name or account)[:100])
    expires_at = int(services.clock.now()) + CODE_TTL_SECONDS
    try:
        _put_item(services, _build_code_key(characters), stored, None, expires_at, account)
    except Conflict:
        raise Unavailable("The generated binding code already exists; retry the request") from None
    return f"{characters[:4]}-{characters[4:]}"


def redeem_code(services: Services, entered_code: str, relay_uid: str) -> BindingCode | None:
    """Bind the user to the code's account. Idempotent for one `relay_uid`; None for any other."""
    key = _build_code_key(entered_code)

    def try_redeem() -> BindingCode | None:
        item = services.table.get(key)
        if item is None or services.clock.now() > (item.expires_at or 0):
            return None
        code = msgspec.json.decode(item.body, type=BindingCode)
        if code.used_by not in (None, relay_uid):
            return None
        if code.used_by is None:
            code.used_by = relay_uid
            _put_item(services, key, code, item, item.expires_at, relay_uid)
        _bind_user(services, code.account, relay_uid)
        return code

    return _retry_on_conflict(services, try_redeem)


def is_bound(services: Services, account: str, relay_uid: str) -> bool:
    cached_bindings, now = services.binding_cache, services.clock.now()
    if cached_bindings.get((account, relay_uid), 0) > now:
        return True
    if relay_uid not in _decode_users(services.table.get(_build_account_key(account))):
        return False
    _cache_binding(services, account, relay_uid)
    return True


def unbind_account(services: Services, account: str) -> None:
    """The account's next order returns `unauthorized`, on which Relay also deletes the binding."""
    key = _build_account_key(account)

    def try_unbind() -> None:
        if (item := services.table.get(key)) is None:
            return
        for relay_uid in _decode_users(item):
            services.binding_cache.pop((account, relay_uid), None)
        services.table.delete(key, version=item.version)

    _retry_on_conflict(services, try_unbind)


def list_bound_users(services: Services, account: str) -> list[str]:
    return _decode_users(services.table.get(_build_account_key(account)))


def list_linked_users(services: Services, link: Item) -> set[str]:
    """Return the users of the account that the item `link` refers to."""
    return set(_decode_users(services.table.get(msgspec.json.decode(link.body))))


def unbind_user(services: Services, relay_uid: str, *, accounts: set[str], links: list[Item]) -> None:
    """Remove the user from `accounts`, and from the accounts that the items `links` refer to."""
    services.binding_cache.clear()

    def try_remove(key: str) -> None:
        item = services.table.get(key)
        if item and relay_uid in (users := _decode_users(item)):
            if remaining_users := [user for user in users if user != relay_uid]:
                _put_item(services, key, remaining_users, item, None)
            else:
                services.table.delete(key, version=item.version)

    for key in {*map(_build_account_key, accounts), *(msgspec.json.decode(link.body) for link in links)}:
        _retry_on_conflict(services, partial(try_remove, key))


def _retry_on_conflict[T](services: Services, attempt: Callable[[], T]) -> T:
    return conditional_writes.retry_on_conflict(
        services, attempt, max_attempts=_MAX_WRITE_ATTEMPTS, subject="the binding"
    )


def _bind_user(services: Services, account: str, relay_uid: str) -> None:
    key = _build_account_key(account)
    item = services.table.get(key)
    if relay_uid not in (users := _decode_users(item)):
        link_key = f"{LINK_KEY_PREFIX}{compute_customer_key(relay_uid)}{compute_customer_key(account)}"
        with suppress(Conflict):  # the user was bound before
            _put_item(services, link_key, key, None, None, relay_uid)
        _put_item(services, key, [*users, relay_uid][-_MAX_USERS_PER_ACCOUNT:], item, None)
    _cache_binding(services, account, relay_uid)


def _cache_binding(services: Services, account: str, relay_uid: str) -> None:
    if len(services.binding_cache) >= _MAX_CACHED_BINDINGS:
        services.binding_cache.clear()
    services.binding_cache[account, relay_uid] = services.clock.now() + _CACHE_TTL_SECONDS


def _decode_users(item: Item | None) -> list[str]:
    return msgspec.json.decode(item.body, type=list[str]) if item else []


def _put_item(
    services: Services,
    key: str,
    body: object,
    previous_item: Item | None,
    expires_at: int | None,
    customer_id: str | None = None,
) -> None:
    item = Item(
        key,
        services.generate_token(6),
        msgspec.json.encode(body).decode(),
        expires_at=expires_at,
        customer_key=compute_customer_key(customer_id) if customer_id else None,
    )
    conditional_writes.put_item(
        services, item, expected_version=previous_item.version if previous_item else None
    )


def _build_code_key(entered_code: str) -> str:
    # Users enter codes in lower case, in full-width letters, and with any dash or none.
    characters = "".join(filter(str.isalnum, unicodedata.normalize("NFKC", entered_code))).upper()
    return "code#" + hashlib.sha256(characters.encode()).hexdigest()


def _build_account_key(account: str) -> str:
    return "account#" + hashlib.sha256(account.encode()).hexdigest()
