"""Makes a bundle runnable."""
