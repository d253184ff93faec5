"""The job database: its tables, its queries, and the client through which the event loop runs them."""
