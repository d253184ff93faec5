"""The bundle file: its manifest, reading and writing."""
