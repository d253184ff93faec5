"""What HTTP and gRPC share of the Open Inference Protocol and of Triton's extensions."""
