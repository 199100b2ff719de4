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
    return at_capture_level(records, capture, _add_fingerprints)


def _add_fingerprints(original: Record, kept: Record) -> Record:
    values = original.attributes
    if len(kept.attributes) == len(values) or attr.RUN_ID in values or kind_of(values) != "tool":
        return kept
    if (step := read_step(values)) is None:
        return kept
    marked = kept.attributes.copy()
    for key, value in ((attr.TOOL_ARGUMENTS, step.arguments), (attr.TOOL_RESULT, step.result)):
        if value is not None:
            digest = blake2b(canonical(value, is_result=False), key=_KEY, digest_size=8)
            marked[key] = as_letters(digest.hexdigest())
    return kept.with_attributes(marked)
