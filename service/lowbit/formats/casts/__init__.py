"""Conversions of plain arrays to fp8, int8 and int4, which the formats use and ``lowbit`` exports."""
