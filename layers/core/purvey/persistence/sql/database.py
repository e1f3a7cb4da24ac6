"""A connection pool with transactions, and the translation of driver errors to the ports' errors."""

import queue
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, ClassVar

from purvey.engine.ports import Unavailable, Unconfirmed

LOCK_TIMEOUT_SECONDS = 2
BATCH_PAUSE_SECONDS = 0.004  # between maintenance writes, so that SQLite's waiting writers take the lock
MAX_CONNECTIONS = 4  # for each process; PostgreSQL allows 100 in total by default
MAX_ROWS_PER_STATEMENT = 64
_POOL_TIMEOUT_SECONDS = 10

type Row = tuple[Any, ...]
# Takes a statement and its parameters. The statement has `?` placeholders and `{name}` dialect fragments.
type Execute = Callable[..., list[Row]]


def format_placeholders(column_count: int, row_count: int = 1) -> str:
    return ", ".join([f"({', '.join('?' * column_count)})"] * row_count)


class Database(ABC):
    driver_error: ClassVar[type[Exception]]
    is_embedded: ClassVar[bool] = False  # a statement costs no round trip
    fragments: ClassVar[Mapping[str, str]]
    # Statements by migration number, for what has no common syntax.
    dialect_migrations: ClassVar[Mapping[int, Sequence[str]]]

    def __init__(self) -> None:
        self._idle_connections: list[Any] = []
        self._connection_slots = queue.SimpleQueue[None]()  # a semaphore, without Python's slow `Condition`
        for _ in range(MAX_CONNECTIONS):
            self._connection_slots.put(None)

    @abstractmethod
    def connect(self) -> Any:
        """Open a connection in autocommit mode."""

    @abstractmethod
    def execute(self, connection: Any, statement: str, parameters: Sequence[Any] = ()) -> list[Row]: ...

    @abstractmethod
    def is_rolled_back(self, error: Any) -> bool:
        """Return whether a commit that raised `error` was definitely not applied."""

    @abstractmethod
    def describe_error(self, error: Any) -> str:
        """Return a description without row data or credentials."""

    @abstractmethod
    def purge_deleted_data(self) -> None: ...

    def read(self, statement: str, parameters: Sequence[Any] = ()) -> list[Row]:
        try:
            with self.borrow_connection() as execute:
                return execute(statement, parameters)
        except Unavailable:  # A pooled connection may predate a restart of the database.
            with self.borrow_connection() as execute:
                return execute(statement, parameters)

    def write[T](self, operation: Callable[[Execute], T], *, is_single_statement: bool = False) -> T:
        """Run `operation` in one durable transaction. A single statement needs no BEGIN and COMMIT."""
        with self.borrow_connection() as execute:
            if is_single_statement:
                return self._commit(partial(operation, execute))
            execute("{begin_write}")
            result = operation(execute)
            self._commit(partial(execute, "COMMIT"))
            return result

    def write_statement(self, statement: str, parameters: Sequence[Any] = ()) -> list[Row]:
        return self.write(lambda execute: execute(statement, parameters), is_single_statement=True)

    @contextmanager
    def borrow_connection(self) -> Iterator[Execute]:
        try:
            self._connection_slots.get(timeout=_POOL_TIMEOUT_SECONDS)
        except queue.Empty:
            raise Unavailable(f"No database connection was free within {_POOL_TIMEOUT_SECONDS} s") from None
        try:
            try:
                connection = self._idle_connections.pop()
            except IndexError:
                connection = self.connect()
            try:
                yield partial(self.execute, connection)
            except BaseException:
                self._roll_back(connection)
                raise
            self._idle_connections.append(connection)
        except self.driver_error as error:
            raise Unavailable(f"The database could not be used: {self.describe_error(error)}") from None
        finally:
            self._connection_slots.put(None)

    def close(self) -> None:
        """Close the idle connections. A later call opens new ones."""
        while True:
            try:
                self._idle_connections.pop().close()
            except IndexError:
                return

    def _commit[T](self, commit: Callable[[], T]) -> T:
        try:
            return commit()
        except self.driver_error as error:
            if self.is_rolled_back(error):
                raise
            raise Unconfirmed(f"The result of a commit is unknown: {self.describe_error(error)}") from None

    def _roll_back(self, connection: Any) -> None:
        try:
            connection.rollback()
        except self.driver_error:  # The connection is broken, so the idle ones probably are too.
            connection.close()
            self.close()
        else:
            self._idle_connections.append(connection)
