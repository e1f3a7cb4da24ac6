"""Builds `Services` on the AWS ports from the environment variables that template.yaml sets."""

from collections.abc import Callable, Mapping
from functools import partial
from random import SystemRandom
from typing import TYPE_CHECKING

from purvey.engine.http import HttpClient
from purvey.engine.secrets import Secrets
from purvey.engine.services import Services, Settings
from purvey.engine.timer import call_later
from purvey.hosts.aws_lambda.metrics import EmbeddedMetrics
from purvey.hosts.environment import RELAY_BASE_URL, SystemClock, parse_callback_hosts
from purvey.orders.messages import QueueName
from purvey.persistence.aws.clients import Clients
from purvey.persistence.aws.dynamodb import DynamoTable
from purvey.persistence.aws.s3 import S3Bucket
from purvey.persistence.aws.secrets_manager import fetch_secret
from purvey.persistence.aws.sqs import SqsQueues
from purvey.supplier.errors import PurveyError

if TYPE_CHECKING:
    from purvey.supplier.app import Supplier

SAM_LOCAL_HINT = "Start `purvey dev --aws-emulator`, and give `sam local` --env-vars .purvey/env.json."
QUEUE_URL_VARIABLES: Mapping[QueueName, str] = {
    "work": "PURVEY_QUEUE_WORK",
    "callbacks": "PURVEY_QUEUE_CALLBACKS",
    "notices": "PURVEY_QUEUE_NOTICES",
    "dead_callbacks": "PURVEY_QUEUE_DEAD_CALLBACKS",
}


def build_aws_services(environ: Mapping[str, str], load_app: "Callable[[], Supplier]") -> Services:
    def get_required_variable(name: str) -> str:
        if not environ.get(name):
            raise PurveyError(f"{name} is not set. Handlers run in a deployed stack or under `purvey dev`.")
        return environ[name]

    # `sam local` passes the developer's real credentials, so PURVEY_EMULATOR_URL also selects fake ones.
    # A function deployed into an emulator has only AWS_ENDPOINT_URL, and keeps its role's credentials.
    purvey_emulator_url = environ.get("PURVEY_EMULATOR_URL")
    emulator_url = purvey_emulator_url or environ.get("AWS_ENDPOINT_URL") or None
    if environ.get("AWS_SAM_LOCAL") and not purvey_emulator_url:
        raise PurveyError(
            f"A local run has no emulator and would use your real AWS account. {SAM_LOCAL_HINT}"
        )
    is_local = emulator_url is not None
    clients = Clients(emulator_url, fake_credentials=bool(purvey_emulator_url))
    clock = SystemClock()
    return Services(
        table=DynamoTable(
            clients,
            get_required_variable("PURVEY_TABLE"),
            get_required_variable("PURVEY_ENTRY_TABLE"),
            shard_count=int(environ.get("PURVEY_SHARD_COUNT") or 1),
        ),
        queues=SqsQueues(
            clients, {queue: get_required_variable(name) for queue, name in QUEUE_URL_VARIABLES.items()}
        ),
        bucket=S3Bucket(clients, get_required_variable("PURVEY_BUCKET")),
        http=HttpClient(is_local),
        clock=clock,
        random=SystemRandom(),
        metrics=EmbeddedMetrics(environ.get("POWERTOOLS_METRICS_NAMESPACE") or "Purvey"),
        secrets=Secrets(partial(fetch_secret, clients, get_required_variable("PURVEY_SECRET_ID")), clock),
        settings=_read_settings(environ, is_local=is_local),
        load_app=load_app,
        call_later=call_later,
    )


def _read_settings(environ: Mapping[str, str], *, is_local: bool) -> Settings:
    callback_base = environ.get("RELAY_CALLBACK_BASE", "").strip().rstrip("/")
    return Settings(
        relay_callback_base=callback_base or ("" if is_local else RELAY_BASE_URL),
        slashx_callback_hosts=parse_callback_hosts(environ),
        allows_loopback_http=is_local,
        local=is_local,
    )
