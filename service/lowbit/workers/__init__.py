"""Worker processes: their pool, its supervision, the messages they exchange and their main loop."""
