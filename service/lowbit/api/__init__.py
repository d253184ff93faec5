"""The network API: access control, the transports, and the process that runs them."""
