"""Storage in PostgreSQL: Optuna's tables, and advisory locks."""

import json
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any, LiteralString

import optuna
from optuna.exceptions import StorageInternalError
from optuna.storages import BaseStorage
from optuna.trial import TrialState

from nnunet_meta.exceptions import UserError
from nnunet_meta.search.storage.base import LOCK_TIMEOUT_SECONDS, SearchStore, StorageUnavailableError, TrialRow
from nnunet_meta.utils.database_url import PASSWORD_VARIABLE, get_password
from nnunet_meta.utils.filesystem import write_durably

try:
    import psycopg
except ImportError:
    raise UserError("--storage requires the PostgreSQL driver: pip install 'nnunet-meta[postgresql]'") from None

# Each side detects a dead peer within about two minutes. The server then releases that client's locks.
KEEPALIVES = {"keepalives_idle": 60, "keepalives_interval": 10, "keepalives_count": 6}
SESSION_SETTINGS = {
    **{f"tcp_{key}": value for key, value in KEEPALIVES.items()},
    "lock_timeout": f"{LOCK_TIMEOUT_SECONDS}s",
    # A frozen client would otherwise keep its rows locked.
    "idle_in_transaction_session_timeout": "60s",
}

CHANGED_TRIALS_QUERY = """
    SELECT number, state::text,
        (SELECT value FROM trial_values WHERE trial_id = trials.trial_id),
        (SELECT '{' || string_agg(to_json(key)::text || ':' || value_json, ',') || '}'
         FROM trial_user_attributes WHERE trial_id = trials.trial_id)
    FROM trials JOIN studies USING (study_id)
    WHERE study_name = %s AND (number >= %s OR number = ANY(%s::int[])) ORDER BY number
"""
STUDY_ATTRIBUTE_QUERY = """
    SELECT value_json FROM study_user_attributes JOIN studies USING (study_id) WHERE study_name = %s AND key = %s
"""
STATES_TABLE_DEFINITION = """
    CREATE TABLE IF NOT EXISTS nnunet_meta_states (
        study_name text, stem text, byte_offset bigint, content bytea, PRIMARY KEY (study_name, stem, byte_offset))
"""
# A value must stay under 1 GB.
STATE_CHUNK_BYTES = 2**25


class PostgresStore(SearchStore):
    """One connection serves Optuna and the locks, as servers limit the number of connections."""

    def __init__(self, url: str, study_name: str) -> None:
        self.url, self.study_name = url, study_name
        self._connection: psycopg.Connection | None = None
        self._held_locks: set[str] = set()
        self._rows_read = 0
        self._running_trials: set[int] = set()

    def _get_connection(self) -> psycopg.Connection:
        if self._connection is None or self._connection.closed:
            settings: dict[str, Any] = {"connect_timeout": 10, "tcp_user_timeout": 120_000, **KEEPALIVES}
            connection = psycopg.connect(self.url, password=get_password(self.url), **settings)
            for key, value in SESSION_SETTINGS.items():
                connection.execute("SELECT set_config(%s, %s, false)", (key, str(value)))
            # A server restart releases all locks.
            for name in self._held_locks:
                connection.execute("SELECT pg_try_advisory_lock(hashtextextended(%s, 0))", (name,))
            connection.commit()
            self._connection = connection
        return self._connection

    def _query(self, query: LiteralString, *values: object) -> list[tuple[Any, ...]]:
        with self.translate_errors():
            connection = self._get_connection()
            with connection.transaction():
                cursor = connection.execute(query, values)
                return cursor.fetchall() if cursor.description else []

    @contextmanager
    def translate_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            # SQLAlchemy wraps the driver's error, and Optuna wraps that.
            wrapper = error.__cause__ if isinstance(error, StorageInternalError) else error
            cause = getattr(wrapper, "orig", wrapper)
            if not isinstance(cause, psycopg.Error):
                raise
            message = str(cause).strip().partition("\n")[0].rstrip(".")
            error_type = StorageUnavailableError if isinstance(cause, psycopg.OperationalError) else UserError
            raise error_type(
                f"Cannot use {self.url}: {message}. Check the server, --storage, and {PASSWORD_VARIABLE} or ~/.pgpass."
            ) from None

    @cached_property
    def storage(self) -> BaseStorage:
        from sqlalchemy import StaticPool

        # Optuna creates missing tables, which must not happen concurrently.
        with self.translate_errors(), self._advisory_lock("nnunet-meta tables"):
            engine = {"creator": self._get_connection, "poolclass": StaticPool}
            return optuna.storages.get_storage(optuna.storages.RDBStorage("postgresql+psycopg://", engine))

    def read_changed_trials(self) -> list[TrialRow]:
        result = self._query(CHANGED_TRIALS_QUERY, self.study_name, self._rows_read, list(self._running_trials))
        rows = [TrialRow(number, TrialState[state], value, json.loads(attrs)) for number, state, value, attrs in result]
        self._running_trials = {row.number for row in rows if not row.state.is_finished()}
        self._rows_read = max([self._rows_read, *(row.number + 1 for row in rows)])
        return rows

    @contextmanager
    def lock(self, name: str) -> Iterator[None]:
        with self._advisory_lock(f"{self.study_name} {name}"):
            yield

    @contextmanager
    def _advisory_lock(self, name: str) -> Iterator[None]:
        self._query("SELECT pg_advisory_lock(hashtextextended(%s, 0))", name)
        self._held_locks.add(name)
        try:
            yield
        finally:
            self._held_locks.discard(name)
            with suppress(StorageUnavailableError):
                self._query("SELECT pg_advisory_unlock(hashtextextended(%s, 0))", name)

    def is_locked(self, name: str) -> bool:
        name = f"{self.study_name} {name}"
        probe: LiteralString = "SELECT pg_try_advisory_xact_lock_shared(hashtextextended(%s, 0))"
        return name in self._held_locks or not self._query(probe, name)[0][0]

    def read_attribute(self, key: str) -> Any:
        result = self._has_table("study_user_attributes") and self._query(STUDY_ATTRIBUTE_QUERY, self.study_name, key)
        return json.loads(result[0][0]) if result else None

    def write_attribute(self, key: str, value: Any) -> None:
        with self.translate_errors():
            self.storage.set_study_user_attr(self.storage.get_study_id_from_name(self.study_name), key, value)

    def upload_state(self, path: Path) -> None:
        with self._advisory_lock("nnunet-meta tables"):
            self._query(STATES_TABLE_DEFINITION)
        content, key = memoryview(path.read_bytes()), (self.study_name, path.stem)
        with self.translate_errors(), self._get_connection().transaction():
            self._query("DELETE FROM nnunet_meta_states WHERE study_name = %s AND stem = %s", *key)
            for offset in range(0, len(content), STATE_CHUNK_BYTES):
                chunk = content[offset : offset + STATE_CHUNK_BYTES]
                self._query("INSERT INTO nnunet_meta_states VALUES (%s, %s, %s, %s)", *key, offset, chunk)

    def download_state(self, path: Path) -> None:
        query: LiteralString = (
            "SELECT content FROM nnunet_meta_states WHERE study_name = %s AND stem = %s ORDER BY byte_offset"
        )
        if chunks := self._has_table("nnunet_meta_states") and self._query(query, self.study_name, path.stem):
            write_durably(path, b"".join(chunk for (chunk,) in chunks))

    def delete_states_except(self, stems: Collection[str]) -> None:
        if self._has_table("nnunet_meta_states"):
            query: LiteralString = "DELETE FROM nnunet_meta_states WHERE study_name = %s AND stem <> ALL(%s::text[])"
            self._query(query, self.study_name, list(stems))

    def _has_table(self, name: str) -> bool:
        return bool(self._query("SELECT to_regclass(%s)", name)[0][0])

    def read_clock(self) -> float:
        return self.read_attribute("clock") or 0.0

    def write_clock(self, seconds: float) -> None:
        self.write_attribute("clock", seconds)

    def delete(self) -> None:
        self.delete_states_except(())
        with self.translate_errors(), suppress(KeyError):
            optuna.delete_study(study_name=self.study_name, storage=self.storage)
