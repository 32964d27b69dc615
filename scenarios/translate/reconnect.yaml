name: burst-replay-after-disconnect
about: A connection is reset after speech, and a new stream sends that speech again in one burst.
exercises: [lifecycle.replay-is-translated]
streams:
  - name: dropped
    pts_origin_ms: 14000000
    steps: [config, say: short-10, silence: 300, drop]
  - name: replay
    after: dropped
    start_ms: 300
    pts_origin_ms: 14000000
    steps: [config, backlog: 1900, say: short-10, silence: 300, end]
