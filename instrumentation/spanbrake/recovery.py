"""The pieces of a recovery policy, as given to ``agent(recovery=...)``."""

from spanbrake.guard.recovery import Recovery, RecoveryPolicy, Remedy, Setback

__all__ = ["Recovery", "RecoveryPolicy", "Remedy", "Setback"]
