"""The steps behind `plan`, `search`, `run`, `contest` and `demo`, once their options are validated."""
