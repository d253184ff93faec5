"""Durable jobs: inference and compiles that are stored in a database, and run by any server that can."""
