"""The web process: serves every route with uvicorn. It runs chats and validation, but holds no lease."""

import asyncio
import logging
import socket
import threading
from contextlib import suppress
from functools import partial

import msgspec
import uvicorn

from purvey.engine import acceptance, log, waiting
from purvey.engine.services import Invocation
from purvey.hosts.server.batch_client import BatchClient
from purvey.hosts.server.channel import Channel
from purvey.hosts.server.child import build_services, exit_process, initialize_child
from purvey.hosts.server.client import SupervisorClient
from purvey.hosts.server.config import ServerConfig
from purvey.hosts.server.fibers import FiberClock
from purvey.hosts.server.http_limits import LimitedHttpProtocol
from purvey.hosts.server.process_pool import WEB_CALL_CONNECTION_COUNT
from purvey.hosts.server.web_app import WebApp
from purvey.hosts.server.web_watchdog import monitor_web_process
from purvey.orders.record import Record

_KEEP_ALIVE_SECONDS = 75  # longer than the 60 s for which proxies usually keep an idle connection


class _UvicornServer(uvicorn.Server):
    def __init__(
        self,
        config: uvicorn.Config,
        control: Channel,
        server_config: ServerConfig,
        app: WebApp,
        client: BatchClient,
    ) -> None:
        super().__init__(config)
        self._app = app
        self._client = client
        self._control = control
        self._server_config = server_config

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await self._client.connect()
        await super().startup(sockets)
        self._control.send_object(("report_ready", (self._server_config.app_loader,)))

    async def main_loop(self) -> None:
        watchdog = asyncio.create_task(monitor_web_process(self._server_config, self._app.threads))
        await super().main_loop()
        watchdog.cancel()  # the supervisor enforces the drain's deadline

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        # This runs at the first await of `shutdown`, which has by then closed the listener.
        asyncio.get_running_loop().call_soon(self._control.send_object, ("report_closed", ()))
        await super().shutdown(sockets)


def run_web_process(
    config: ServerConfig, process_id: str, connections: list[Channel], listener: socket.socket
) -> None:
    control, *call_connections = connections
    try:
        initialize_child(config, process_id, connections)
        listener.set_inheritable(False)
        try:
            config.app_loader.load_app()
        except Exception as error:
            control.send_object(("report_load_error", (error,)))
        else:
            _serve_requests(config, control, call_connections, listener)
    except BaseException as error:
        log.log_failure("The web process failed", error, local=config.settings.local)
    exit_process()


def _serve_requests(
    config: ServerConfig, control: Channel, connections: list[Channel], listener: socket.socket
) -> None:
    batch_connection, *connections = connections
    client = BatchClient(batch_connection, connections[:WEB_CALL_CONNECTION_COUNT], exit_process)
    # A sync order occupies a connection until it ends, so those have their own.
    sync_client = SupervisorClient(connections[WEB_CALL_CONNECTION_COUNT:], exit_process)
    services = build_services(config, client, FiberClock(), partial(_accept_in_child, sync_client))
    app = WebApp(config, services, client)
    logging.getLogger("uvicorn").setLevel(logging.ERROR)
    server = _UvicornServer(
        uvicorn.Config(
            config.middleware(app) if config.middleware else app,
            interface="asgi3",
            http=LimitedHttpProtocol,
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,  # a file's URL is a credential
            server_header=False,
            proxy_headers=bool(config.trusted_proxies),
            forwarded_allow_ips=list(config.trusted_proxies),
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        ),
        control,
        config,
        app,
        client,
    )

    def wait_for_stop_request() -> None:
        with suppress(EOFError, OSError):
            control.receive_object()
        server.should_exit = True

    threading.Thread(target=wait_for_stop_request, daemon=True).start()
    server.run([listener])


def _accept_in_child(
    client: SupervisorClient, request: acceptance.OrderRequest, invocation: Invocation
) -> Record:
    is_bound = not request.customer.account or request.is_bound()  # a closure cannot be pickled
    request = msgspec.structs.replace(request, is_bound=partial(bool, is_bound))
    record: Record = waiting.call_blocking(
        partial(client.call_method, "accept_sync_order", request.id, request, invocation)
    )
    return record
