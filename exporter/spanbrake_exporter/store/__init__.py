"""The local store: one SQLite file under ``home`` that any number of processes share."""

from spanbrake_exporter.store.database import StoreError
from spanbrake_exporter.store.reader import Reader
from spanbrake_exporter.store.records import Cohort, Failure, Filters, Run, Session, Span
from spanbrake_exporter.store.writer import Store

__all__ = [
    "Cohort",
    "Failure",
    "Filters",
    "Reader",
    "Run",
    "Session",
    "Span",
    "Store",
    "StoreError",
]
