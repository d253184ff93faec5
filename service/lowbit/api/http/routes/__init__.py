"""Thin routes. Each sits on a router that names the key it needs."""
