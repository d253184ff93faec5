"""Conversions of plain arrays to fp8 and 4-bit groups, which the formats use and ``lowbit`` exports."""
