"""The faults and legal variants of the MLLP service."""
