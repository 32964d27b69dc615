format: 1
known_failures:
  - rule: pts.follows-client-clock
    scenario: stored-keys
    reason: The old decoder counts from the start of the stream.
  - rule: end.needs-no-half-close
    reason: Fixed in the next release.
