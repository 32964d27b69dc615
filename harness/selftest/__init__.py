"""Tests the suite against the reference server's faults and legal variants."""
