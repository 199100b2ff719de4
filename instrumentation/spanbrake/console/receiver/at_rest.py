"""A request as it may wait on disk: with no more content than the capture level allows."""

import os
from collections.abc import Sequence
from hashlib import blake2b

from spanbrake.guard.loops.canonical import as_letters, canonical
from spanbrake.tracing.dialects import kind_of, read_step
from spanbrake_exporter import Record, at_capture_level
from spanbrake_exporter import attributes as attr

_KEY = os.urandom(16)  # never stored, so nothing can be guessed from a fingerprint


def for_disk(records: Sequence[Record], capture: str) -> bytes:
    """Fingerprints stand in for a tool's arguments and result, so repeats show after a crash."""

    def add_fingerprints(original: Record, kept: Record) -> Record:
        if kind_of(original.attributes) != "tool" or attr.RUN_ID in original.attributes:
            return kept
        step, seen = read_step(original.attributes), read_step(kept.attributes)
        if step is None or seen is None:
            return kept
        stand_ins = {
            key: _fingerprint(value)
            for key, value, left in (
                (attr.TOOL_ARGUMENTS, step.arguments, seen.arguments),
                (attr.TOOL_RESULT, step.result, seen.result),
            )
            if value is not None and left is None
        }
        return kept.with_attributes({**kept.attributes, **stand_ins})

    return at_capture_level(records, capture, add_fingerprints)


def _fingerprint(value: object) -> str:
    data = canonical(value, is_result=False)
    return as_letters(blake2b(data, key=_KEY, digest_size=8).hexdigest())
