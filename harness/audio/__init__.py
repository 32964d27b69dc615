"""Audio datasets for load streams: decoded once per host, and memory-mapped.

The coordinator calls `prepare_dataset` and sends `dataset.manifest` to each worker. A worker calls
`attach_dataset`, and each of its streams reads `dataset.iter_segments(seed)`.
"""
