"""The command line, with the analysis, report and receiver behind it."""
