# For each protocol, the stream that `check` repeats to measure a target's latency.
translate:
  steps: [config, say: short-2, silence: 200, end, half_close]
mllp:
  steps: [system, say: short-2, silence: 200, half_close]
