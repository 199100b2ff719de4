"""Where money and time went. The commands, the report and ``spanbrake.analysis`` share this."""
