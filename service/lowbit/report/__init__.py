"""The compiler's report: its data, and its rendering as text and as a page."""
