"""Durable jobs. The modules that need SQLAlchemy are imported on first use, by ``gateway``."""
