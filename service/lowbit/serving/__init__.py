"""The server without its transports: inference, models, scheduling, jobs, storage and metrics."""
