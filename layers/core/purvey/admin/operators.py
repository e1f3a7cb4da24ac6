"""Named operator keys. Each is one entry of the stack's secret, which holds only its hash."""

import hashlib
import hmac
import re
import secrets
from collections.abc import Callable
from typing import NamedTuple

from purvey.engine.secrets import REFETCH_SECONDS, Entries, Secrets
from purvey.supplier.errors import UsageError

OPERATOR_KEY = "PURVEY_OPERATOR_KEY"  # the environment variable
OPERATOR_PREFIX = "operator:"
# Timeline actor names of the system components.
RESERVED_NAMES = frozenset({"relay", "slashx", "webhook", "code", "purvey"})


class Operator(NamedTuple):
    name: str
    # Stored in the session. It is derived from the key, so reusing a name does not revalidate old sessions.
    key_fingerprint: str


def generate_operator_key() -> str:
    return f"pvk_{secrets.token_hex(20)}"


def build_operator_entry(name: str, key: str) -> tuple[str, str]:
    """Return the entry name and hashed `key` to store in the secret."""
    if not re.fullmatch(r"\w[\w.@-]{0,31}", name) or name.lower() in RESERVED_NAMES:
        raise UsageError(
            f"{name!r} cannot name an operator. Use up to 32 letters, Chinese characters, digits or . _ @ -, "
            f"and none of {', '.join(sorted(RESERVED_NAMES))}."
        )
    if not key.strip():
        raise UsageError("An operator key cannot be empty.")
    return OPERATOR_PREFIX + name, _hash_key(key)


def list_operator_names(entries: Entries) -> list[str]:
    return sorted(name.removeprefix(OPERATOR_PREFIX) for name in entries if name.startswith(OPERATOR_PREFIX))


def find_operator_by_key(store: Secrets, key: str) -> Operator | None:
    key_hash = _hash_key(key).encode()
    return _find_operator(store, lambda _, stored_hash: hmac.compare_digest(stored_hash.encode(), key_hash))


def is_operator_valid(store: Secrets, operator: Operator) -> bool:
    return _find_operator(store, lambda candidate, _: candidate == operator) is not None


def _find_operator(store: Secrets, matches: Callable[[Operator, str], bool]) -> Operator | None:
    def search_entries(entries: Entries) -> Operator | None:
        for name in list_operator_names(entries):
            stored_hash = entries[OPERATOR_PREFIX + name]
            if matches(operator := Operator(name, _hash_key(stored_hash)[-16:]), stored_hash):
                return operator
        return None

    # max_age_seconds bounds how long a revoked key remains valid.
    return store.verify_credentials(search_entries, max_age_seconds=REFETCH_SECONDS)


def _hash_key(key: str) -> str:
    # Keys are 160 random bits, so a slow password hash would add nothing.
    return "sha256:" + hashlib.sha256(key.strip().encode()).hexdigest()
