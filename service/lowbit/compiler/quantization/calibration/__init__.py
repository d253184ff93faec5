"""What real samples make possible: better rounding, activation scales and an error budget."""
