format: 1
name: stored-transcribe
about: Speech with tokens.
exercises: [tokens.returned-unmodified]
streams:
  - call: transcribe
    account: main
    credential: valid
    packet_bytes: [6400, 9600]
    paced: true
    steps:
      - system
      - token: <start>
      - token: {text: <mid>, after_ms: 500}
      - say: short-1
      - wait: consolidated
---
name: stored-calls
about: The steps and values that the other scenario leaves out.
suite: full
alone: true
streams:
  - {name: login, call: login, credential: wrong}
  - {name: systems, call: systems, credential: missing}
  - {name: forged, call: systems, credential: forged}
  - {name: expired, call: systems, account: brief, credential: expired}
  - {name: busy, call: systems, expect: decoders-in-use}
  - {name: add, call: add-node, account: admin}
  - {name: listed, after: add, call: list-nodes, account: admin, expect: node-listed}
  - {name: remove, after: listed, call: remove-node, account: admin}
  - {name: gone, after: remove, call: list-nodes, account: admin, expect: node-gone}
  - {name: again, after: gone, call: remove-node, account: admin, expect: no-such-node}
  - {name: spends, account: quota, expect: quota-runs-out, steps: [system, silence: 10000]}
  - {name: spent, after: spends, account: quota, expect: no-quota, steps: [system]}
  - {name: concurrent, account: concurrent, expect: too-many-at-once, steps: [system]}
  - {name: daily, account: daily, expect: too-many-today, steps: [system]}
  - {name: full, expect: no-decoder, steps: [system]}
  - {name: unknown, steps: [unknown_system, half_close]}
  - {name: holder, steps: [system, idle: 100, hold_until: busy, drop]}
  - name: packets
    packet_bytes: 3200
    paced: false
    steps: [system, begin_saying: short-2, empty, wait: eos, half_sample, cancel]
