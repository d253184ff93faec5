"""The gRPC transport. It needs the ``grpc`` extra, and is imported only when --grpc-port is given."""
