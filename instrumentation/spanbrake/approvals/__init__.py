"""Pause for a person, and the channels that reach one."""
