"""Widens the layers that matter most, until the outputs are within the user's limits or else the floor."""
