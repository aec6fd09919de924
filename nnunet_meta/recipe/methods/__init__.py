"""One TOML file for each method."""
