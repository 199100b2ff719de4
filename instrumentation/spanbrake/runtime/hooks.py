"""Hook each model SDK as soon as the application has imported it, and no sooner."""

from __future__ import annotations

import sys
import threading
from functools import partial
from importlib import import_module
from importlib.util import find_spec

from spanbrake_exporter.faults import report_fault

# By name, since integrations lie above this package and are imported only when they are used.
_INTEGRATIONS = {name: f"spanbrake.integrations.{name}" for name in ("anthropic", "openai")}
_lock = threading.RLock()
_done = False


def install() -> None:
    """Safe to call often. The hooks stay, and do nothing outside a set-up or a run."""
    global _done
    if _done:
        return
    with _lock:
        for package, integration in () if _done else _INTEGRATIONS.items():
            if package in sys.modules:
                _hook(integration)
            elif find_spec(package) is not None:
                import wrapt

                wrapt.register_post_import_hook(partial(_hook, integration), package)
        _done = True


def _hook(integration: str, *_: object) -> None:
    try:
        import_module(integration).install()
    except Exception:
        report_fault(f"load {integration}")
