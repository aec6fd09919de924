"""Paper-specific applications that do not use the search."""
