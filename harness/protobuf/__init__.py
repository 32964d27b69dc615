"""Protobuf descriptors and wire format, independent of any protocol."""
