"""What ``spanbrake serve`` runs: wire -> inbox -> ordering -> marks -> store and destinations."""
