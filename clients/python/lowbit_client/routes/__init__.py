"""The methods of both clients, grouped as the routes are."""
