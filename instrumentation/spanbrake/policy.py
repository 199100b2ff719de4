"""The answers of a policy gate, as given to ``agent(policy=...)``."""

from spanbrake.guard.policy import Gate, Ruling, allow, deny, instruct

__all__ = ["Gate", "Ruling", "allow", "deny", "instruct"]
