name: decoders-follow-use
about: The list is read with three streams open, and after they have closed, cancelled and dropped.
exercises: [systems.decoders-follow-use]
alone: true
streams:
  - {name: closes, steps: [system, hold_until: busy]}
  - {name: cancels, steps: [system, hold_until: busy, cancel]}
  - {name: drops, steps: [system, hold_until: busy, silence: 200, drop]}
  - {name: busy, start_ms: 300, call: systems, expect: decoders-in-use}
  - {name: idle, after: drops, start_ms: 100, call: systems, expect: decoders-in-use}
---
name: every-decoder-taken
about: Streams occupy all available decoders, and one more stream is opened.
exercises: [systems.none-available]
streams:
  - {name: holder, copies: limit, steps: [system, hold_until: one-more]}
  - {name: full, start_ms: 500, call: systems, expect: decoders-in-use}
  - {name: one-more, after: full, expect: no-decoder, steps: [system, silence: 200]}
