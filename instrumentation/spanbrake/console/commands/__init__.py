"""One module for each command of ``spanbrake``."""
