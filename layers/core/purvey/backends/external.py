"""Backends that delegate orders to an operator or to the supplier's own system."""

from urllib.parse import urlsplit

from purvey.engine.http import is_url_allowed
from purvey.supplier.backend import ExternalBackend
from purvey.supplier.errors import DefinitionError


class Desk(ExternalBackend):
    """As `by=`: each order waits at /desk until an operator proposes, completes or fails it."""


class Webhook(ExternalBackend):
    """As `by=`: `url` is notified of each order, and responds through the order API.

    `key` names the secret that signs the requests.
    """

    webhook = True

    def __init__(self, url: str, *, key: str) -> None:
        if not (is_url_allowed(url, local=True) and urlsplit(url).hostname):
            raise DefinitionError(
                "Webhook(url) must start with https://, or http://localhost in a local run."
            )
        if not key or key.startswith("whsec_"):
            raise DefinitionError(
                'Webhook(key=) is the name of a secret, such as key="shop", not the secret itself. '
                "Make one with: purvey secrets set shop --generate"
            )
        self.url = url
        self.key = key
        self.secret_names = (key,)
