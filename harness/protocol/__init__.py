"""The interface that a protocol implements, and the code that protocols share."""
