import sqlite3
from contextlib import closing

import psycopg
import pytest

from support.asking import Person, Receiver
from support.postgres import Postgres


@pytest.fixture(scope="session")
def postgres():
    with Postgres() as server:
        yield server


@pytest.fixture(params=["sqlite", pytest.param("postgres", marks=pytest.mark.slow)])
def url(request, home, monkeypatch):
    """Each store in turn, as the one that the environment names."""
    if request.param == "postgres":
        url = request.getfixturevalue("postgres").new_database()
    else:
        url = f"sqlite:///{home}/approvals.db"
    monkeypatch.setenv("SPANBRAKE_APPROVALS_URL", url)
    return url


@pytest.fixture
def sql(url):
    """Runs a statement on the store, as its administrator could."""

    def run(statement):
        if url.startswith("sqlite"):
            path = url.removeprefix("sqlite:///")
            connection = sqlite3.connect(path, isolation_level=None, timeout=60)
        else:
            connection = psycopg.connect(url, autocommit=True)
        with closing(connection):
            cursor = connection.execute(statement)
            return cursor.description and cursor.fetchall()

    return run


@pytest.fixture
def person():
    return Person()


@pytest.fixture
def receiver():
    with Receiver() as server:
        yield server
