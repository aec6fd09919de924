"""Worker processes that run trials, and the supervisor that monitors them."""
