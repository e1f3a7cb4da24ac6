"""The soak's server targets: `purvey serve` on SQLite, or two of them on one PostgreSQL."""

import asyncio
import itertools
import os
import subprocess
from collections import Counter
from contextlib import asynccontextmanager, closing, suppress
from pathlib import Path

import psutil

from purvey.engine import serialization
from purvey.engine.ports import Item
from purvey_cli.dev.child_process import PURVEY_COMMAND
from purvey_cli.emulator import find_free_port
from purvey_cli.storage import StorageLocation
from tests.server.fixtures import has_exited
from tests.soak.async_utils import run_background_tasks, wait_until

SERVICE = Path(__file__).with_name("service.py")
KILL_KINDS = ("a busy worker", "the supervisor alone", "the whole tree", "the web process", "the fork server")
_KILLS_PER_DATABASE_RESTART = 6  # not a multiple of len(KILL_KINDS), so that a restart follows each kind
_EXIT_TIMEOUT_SECONDS = 20


class ManagedServer:
    """Restarts `purvey serve` on the same port whenever it exits, as a service manager does."""

    def __init__(self, directory, database_url):
        directory.mkdir()
        self.directory, self.port = directory, find_free_port()
        self.process = None
        self._arguments = [f"--app={SERVICE}", f"--port={self.port}"]
        self._arguments += [f"--database-url={database_url}"] if database_url else []

    async def keep_running(self, environ):
        while True:
            with (self.directory / "log").open("ab") as log:
                self.process = psutil.Popen(
                    [*PURVEY_COMMAND, "serve", *self._arguments],
                    cwd=self.directory,
                    env=environ,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                )
            await wait_until(lambda: self.process.poll() is not None)

    def list_processes(self):
        """Found by working directory, since those of a killed fork server are no longer descendants."""
        directory = str(self.directory.resolve())
        return [process for process in psutil.process_iter(["cwd"]) if process.info["cwd"] == directory]

    def find_web_process(self):
        for process in self.list_processes():
            with suppress(psutil.Error):
                if any(each.status == psutil.CONN_LISTEN for each in process.net_connections("tcp4")):
                    return process
        return None

    def find_fork_server(self):
        with suppress(psutil.Error):
            children = self.process.children()
            return next((child for child in children if "forkserver" in " ".join(child.cmdline())), None)
        return None

    def find_busy_worker(self):
        """The worker that last began a side effect, if it is one of this server's."""
        pid = (self.directory.parent / "pids").read_text().split()[-1:]
        return next((process for process in self.list_processes() if [str(process.pid)] == pid), None)


class ServerTarget:
    has_dead_letter_queue = False

    def __init__(self, directory, random, postgres=None):
        self.kill_counts, self.problems = Counter(), []
        self.database_restart_count = 0
        self._random, self._postgres = random, postgres
        database_url = postgres and postgres.create_database()
        self._servers = [
            ManagedServer(directory / f"server-{number}", database_url)
            for number in range(2 if postgres else 1)
        ]
        self._location = StorageLocation(self._servers[0].directory / "purvey-data", database_url, None)
        self._kill_kinds = itertools.cycle(KILL_KINDS)
        self._next_kill_kind = next(self._kill_kinds)
        (directory / "pids").touch()

    def get_statistics(self):
        return {"Database": {"immediate shutdowns and restarts": self.database_restart_count}}

    @asynccontextmanager
    async def run_deployment(self, _, listener, variables, secrets, clock):
        self._location.change_secret_entries(lambda entries: entries | secrets)
        load_balancer = await asyncio.start_server(self._forward_connection, sock=listener)
        try:
            async with run_background_tasks() as tasks:
                for server in self._servers:
                    tasks.create_task(server.keep_running(os.environ | variables))
                await self._wait_until_serving()
                yield
        finally:
            load_balancer.close()
            load_balancer.close_clients()
            await self._stop_servers()

    async def kill_process(self):
        """Returns whether it killed one. The kinds of kill alternate."""
        await self._wait_until_serving()
        server, kind = self._random.choice(self._servers), self._next_kill_kind
        processes = server.list_processes()
        targets = {
            "a busy worker": lambda: [server.find_busy_worker()],
            "the web process": lambda: [server.find_web_process()],
            "the fork server": lambda: [server.find_fork_server()],
            "the supervisor alone": lambda: [server.process],
            "the whole tree": lambda: [server.process, *processes],
        }[kind]()
        if targets == [None]:
            return False
        for send_signal in (psutil.Process.suspend, psutil.Process.kill):  # no target sees another's exit
            for process in targets:
                with suppress(psutil.NoSuchProcess):
                    send_signal(process)
        self.kill_counts[kind] += 1
        self._next_kill_kind = next(self._kill_kinds)
        if server.process in targets:
            await self._require_exit(processes, f"a kill of {kind}")
        if self._postgres and self.kill_counts.total() % _KILLS_PER_DATABASE_RESTART == 1:
            await self._restart_database()
        return True

    def stop_faults(self):
        """The only faults are those of `kill_process`."""

    def load_order_bodies(self):
        with self._location.open_store() as store:
            rows = [row for row in store.table.iter_rows() if isinstance(row, Item)]
        return [row.body for row in rows if row.key.startswith(serialization.KEY_PREFIX)]

    async def _restart_database(self):
        await asyncio.to_thread(self._postgres.stop)
        await asyncio.sleep(self._random.uniform(0, 2))
        await asyncio.to_thread(self._postgres.start)
        self.database_restart_count += 1

    async def _wait_until_serving(self):
        async with asyncio.timeout(120):
            await wait_until(lambda: all(server.find_web_process() for server in self._servers))

    async def _require_exit(self, processes, cause):
        with suppress(TimeoutError):
            await asyncio.wait_for(wait_until(lambda: all(map(has_exited, processes))), _EXIT_TIMEOUT_SECONDS)
        for process in processes:
            if not has_exited(process):
                self.problems.append(f"process {process.pid} was left running after {cause}")
                process.kill()

    async def _stop_servers(self):
        supervisors = [server.process for server in self._servers if server.process]

        for supervisor in supervisors:
            with suppress(psutil.NoSuchProcess):
                supervisor.terminate()
        await self._require_exit(supervisors, "SIGTERM")
        self.problems += [
            f"exit status {code} after SIGTERM" for each in supervisors if (code := each.wait())
        ]
        for server in self._servers:
            await self._require_exit(server.list_processes(), "its supervisor's exit")

    async def _forward_connection(self, client_reader, client_writer):
        """A TCP load balancer, which tries the servers in random order."""
        with closing(client_writer), suppress(asyncio.CancelledError):
            for server in self._random.sample(self._servers, len(self._servers)):
                with suppress(ConnectionError):
                    reader, writer = await asyncio.open_connection("127.0.0.1", server.port)
                    await asyncio.gather(
                        _copy_stream(client_reader, writer), _copy_stream(reader, client_writer)
                    )
                    return


async def _copy_stream(reader, writer):
    with closing(writer), suppress(ConnectionError):
        while data := await reader.read(2**16):
            writer.write(data)
