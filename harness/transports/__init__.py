"""gRPC transports: grpcio for conformance, and an HTTP/2 client on gevent for load."""
