"""A private PostgreSQL server on loopback."""

import os
import shutil
import socket
import subprocess
import tempfile
import uuid
from pathlib import Path

import psycopg

from support.tools import clean_env, missing


class Postgres:
    def __enter__(self):
        found = shutil.which("initdb") or max(
            Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None
        )
        self._bin = Path(found or missing("PostgreSQL is not installed")).resolve().parent
        # The server refuses to run as root, and its user cannot enter pytest's directories.
        self._user = "postgres" if os.geteuid() == 0 else None
        self._data = tempfile.mkdtemp(prefix="spanbrake-postgres-")
        if self._user:
            shutil.chown(self._data, self._user)
        with socket.create_server(("127.0.0.1", 0)) as free:
            self._port = free.getsockname()[1]
        self._run("initdb", "--no-sync", "--auth=trust", "--username=tester", "--encoding=UTF8")
        self.start()
        return self

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self._data)

    def start(self):
        options = f"-h 127.0.0.1 -p {self._port} -k {self._data} -F"
        self._run("pg_ctl", "start", "--wait", "-l", f"{self._data}/log", "-o", options)

    def stop(self):
        self._run("pg_ctl", "stop", "--wait", "--mode=fast")

    def new_database(self):
        name = f"test_{uuid.uuid4().hex}"
        server = f"postgresql://tester@127.0.0.1:{self._port}"
        with psycopg.connect(f"{server}/postgres", autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return f"{server}/{name}"

    def _run(self, program, *arguments):
        command = [self._bin / program, "-D", self._data, *arguments]
        subprocess.run(
            command, user=self._user, cwd="/", env=clean_env(), check=True, capture_output=True
        )
