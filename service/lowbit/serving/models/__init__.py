"""The served models: their versions, loading and variables."""
