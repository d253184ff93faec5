"""What ``lowbit bench`` measures, and its HTTP client."""
