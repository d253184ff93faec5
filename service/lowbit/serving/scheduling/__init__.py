"""Which requests run, and when: admission, the queue and dispatch to workers."""
