"""For --max-error: widens the layers that matter most until the error is within the budget."""
