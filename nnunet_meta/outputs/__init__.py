"""Writing outputs: which paths a command may replace, and staged writes that appear complete or not at all."""
