"""The FastAPI routes. Each router states the key that its routes need."""
