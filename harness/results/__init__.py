"""The result types that engines produce and reports consume."""
