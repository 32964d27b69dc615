"""The server process: lifecycle, gRPC server and HTTP API."""
