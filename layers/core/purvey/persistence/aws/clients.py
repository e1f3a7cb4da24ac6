"""Lazily created botocore clients that share one session, and the translation of their errors."""

import os
import ssl
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError, SSLError
from botocore.session import Session

from purvey.engine.ports import Unavailable
from purvey.persistence.aws import FAKE_KEY, LOCAL_REGION, OPTIMIZED_DATA_DIRECTORY
from purvey.persistence.aws.session import MinimalSession

CONNECT_TIMEOUT_SECONDS = 1
# (max attempts, read timeout in seconds). Relay requires a response within 3 s; botocore's default is 60 s.
ATTEMPTS_AND_TIMEOUT_BY_SERVICE = {
    "dynamodb": (1, 1.5),  # An SDK retry of an applied conditional write would fail its own condition.
    "sqs": (2, 1),
    "secretsmanager": (2, 1),
    "s3": (3, 5),
}
EMULATOR_TIMEOUT_SECONDS = 20  # The emulator competes for CPU with other local processes.


class Clients:
    def __init__(self, emulator_url: str | None = None, *, fake_credentials: bool = False) -> None:
        self._emulator_url = emulator_url
        self._fake_credentials = fake_credentials
        models_directory = OPTIMIZED_DATA_DIRECTORY / "models"
        self._session = MinimalSession(models_directory) if models_directory.is_dir() else Session()
        self._ca_bundle_path = _find_amazon_ca_bundle(self._session)
        self._clients_by_service: dict[str, Any] = {}
        self._lock = threading.Lock()  # Clients are thread-safe, but client creation is not.

    def get(self, service: str) -> Any:
        with self._lock:
            if service not in self._clients_by_service:
                self._clients_by_service[service] = self._create_client(service)
            return self._clients_by_service[service]

    def use_default_ca_bundle(self) -> None:
        with self._lock:
            if self._ca_bundle_path:
                self._ca_bundle_path = None
                self._clients_by_service.clear()

    def _create_client(self, service: Any) -> Any:
        attempts, read_timeout_seconds = ATTEMPTS_AND_TIMEOUT_BY_SERVICE.get(service, (3, 30))
        is_emulated = self._emulator_url is not None
        if is_emulated:
            read_timeout_seconds = max(read_timeout_seconds, EMULATOR_TIMEOUT_SECONDS)
        config = Config(
            connect_timeout=EMULATOR_TIMEOUT_SECONDS if is_emulated else CONNECT_TIMEOUT_SECONDS,
            read_timeout=read_timeout_seconds,
            retries={"mode": "standard", "total_max_attempts": attempts},
            max_pool_connections=32,
            tcp_keepalive=True,
            parameter_validation=False,  # The service validates the parameters too.
            proxies={} if is_emulated else None,
            # Download URLs must use the regional endpoint: the global one does not serve ap-east-1.
            s3={"addressing_style": "path" if is_emulated else "virtual"},
            signature_version="s3v4" if service == "s3" else None,
        )
        key = FAKE_KEY if self._fake_credentials else None
        return self._session.create_client(
            service,
            region_name=LOCAL_REGION if self._fake_credentials else None,
            endpoint_url=self._emulator_url,
            aws_access_key_id=key,
            aws_secret_access_key=key,
            verify=self._ca_bundle_path,
            config=config,
        )


def _find_amazon_ca_bundle(session: Session) -> str | None:
    """Return the path of the Amazon-only CA bundle, or None in China regions or with a custom bundle.

    Each new connection parses the whole bundle, so a small one reduces connection time.
    """
    bundle_path = OPTIMIZED_DATA_DIRECTORY / "amazon-roots.pem"
    if not bundle_path.is_file() or os.environ.get("AWS_REGION", "").startswith("cn-"):
        return None
    has_custom_bundle = session.get_config_variable("ca_bundle") or "REQUESTS_CA_BUNDLE" in os.environ
    return None if has_custom_bundle else str(bundle_path)


def call_operation(clients: Clients, service: str, operation: str, **request: Any) -> Any:
    """Call `operation`, and retry with the default CA bundle if certificate verification fails.

    AWS does not guarantee that its certificates chain to Amazon's roots. Verification fails before
    the request is sent, so the retry is safe for writes too.
    """
    try:
        return getattr(clients.get(service), operation)(**request)
    except SSLError as error:
        if not any(isinstance(cause, ssl.SSLCertVerificationError) for cause in error.kwargs["error"].args):
            raise
    clients.use_default_ca_bundle()
    return getattr(clients.get(service), operation)(**request)


def describe_error(error: BotoCoreError | ClientError) -> str:
    """Return a description that is safe to log. AWS's error messages may contain request data."""
    if isinstance(error, ClientError):
        return f"{error.operation_name} failed with {error.response.get('Error', {}).get('Code')}"
    return type(error).__name__


@contextmanager
def translate_errors(resource_name: str) -> Iterator[None]:
    """Translate every botocore error to `Unavailable`. Only for calls that are safe to repeat."""
    try:
        yield
    except (BotoCoreError, ClientError) as error:
        raise Unavailable(f"The {resource_name} could not be used: {describe_error(error)}") from error
