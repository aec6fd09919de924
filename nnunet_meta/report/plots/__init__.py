"""The figures of a search's report."""
