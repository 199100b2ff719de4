"""Readers for recorded runs, and the judging of each by the loop detector."""
