"""Set-up, scopes, tools and events: the one path that a call takes."""
