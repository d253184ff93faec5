"""The Open Inference Protocol's HTTP bodies: a JSON envelope, and tensors inside it or as bytes after it."""
