name: half-close-without-end
about: The client half-closes with speech pending, and on another stream with none.
exercises: [lifecycle.half-close-ends]
streams:
  - name: pending
    steps: [config, say: short-3, half_close]
  - name: no-audio
    steps: [config, half_close]
---
name: cancel-at-each-stage
about: Streams are cancelled after config, in mid-speech and after a flush, while another continues.
exercises: [lifecycle.bystander-goes-on, lifecycle.new-stream-works]
streams:
  - name: bystander
    pts_origin_ms: 1000000
    steps: [config, say: medium-5, silence: 700, say: short-4, silence: 300, end]
  - name: after-config
    start_ms: 300
    steps: [config, idle: 100, cancel]
  - name: in-speech
    after: after-config
    start_ms: 100
    steps: [config, begin_saying: short-5, cancel]
  - name: after-flush
    after: in-speech
    start_ms: 100
    steps: [config, say: short-6, flush, idle: 30, cancel]
  - name: newcomer
    after: after-flush
    start_ms: 100
    pts_origin_ms: 2000000
    steps: [config, say: short-7, silence: 300, end]
---
name: dropped-connection
about: A connection is reset in mid-speech while another stream continues; a new stream follows.
exercises: [lifecycle.bystander-goes-on, lifecycle.new-stream-works]
streams:
  - name: bystander
    pts_origin_ms: 3000000
    steps: [config, say: short-10, silence: 300, wait: neighbour, say: medium-6, silence: 300, end]
  - name: dropped
    start_ms: 300
    steps: [config, begin_saying: medium-7, drop]
  - name: newcomer
    after: dropped
    start_ms: 100
    pts_origin_ms: 4000000
    steps: [config, say: short-8, silence: 300, end]
---
name: replay-on-new-stream
about: A second stream sends the same audio with the same PTS, and a third with another PTS origin.
exercises:
  - lifecycle.replay-is-translated
  - lifecycle.streams-are-isolated
  - lifecycle.no-spurious-unavailable
  - lifecycle.limit-is-stable
streams:
  - name: first
    pts_origin_ms: 5000000
    steps: [config, say: short-9, silence: 300, end]
  - name: replay
    after: first
    pts_origin_ms: 5000000
    steps: [config, say: short-9, silence: 300, end]
  - name: other-clock
    after: replay
    pts_origin_ms: 6000000
    steps: [config, say: short-9, silence: 300, end]
---
name: reused-session-id
about: A stream is cancelled with speech pending, and a new one reuses its session_id.
exercises: [lifecycle.reused-session]
streams:
  - name: first
    pts_origin_ms: 7000000
    steps: [config: {session_id: shared}, say: short-11, cancel]
  - name: second
    after: first
    start_ms: 300
    pts_origin_ms: 100000
    steps: [config: {session_id: shared}, say: short-12, silence: 300, end]
---
name: two-streams-at-once
about: Two concurrent streams send different speech with different PTS origins.
exercises: [lifecycle.streams-are-isolated, speech.no-foreign-words]
streams:
  - name: one
    pts_origin_ms: 8000000
    steps: [config, say: short-13, silence: 300, flush, say: short-14, silence: 300, end]
  - name: other
    start_ms: 150
    pts_origin_ms: 9000000
    steps: [config, say: short-15, silence: 300, flush, say: short-16, silence: 300, end]
---
name: two-pairs-at-once
about: A stream in a second language opens while the first is sending speech.
exercises: [lifecycle.streams-are-isolated, speech.target-language]
streams:
  - name: first-pair
    pts_origin_ms: 10000000
    steps: [config, say: short-1, silence: 300, flush, say: short-2, silence: 300, end]
  - name: second-pair
    start_ms: 500
    pts_origin_ms: 11000000
    steps: [config: {pair: second}, say: short-3, silence: 300, flush, say: short-4, silence: 300, end]
---
name: stream-limit
about: The stream limit is reached and exceeded by one; all are cancelled, and it is reached again.
exercises: [lifecycle.limit-refuses-promptly, lifecycle.limit-status, lifecycle.slots-are-freed]
# Opening this many streams can take seconds on a busy host. After a `wait` step, the idle time
# counts from when the wait ends, so that all streams hold their slots at the same time.
streams:
  - name: filler
    copies: limit
    steps: [config, silence: 100, wait: neighbour, cancel]
  - name: one-more
    start_ms: 300
    steps: [wait: sentence, idle: 600, config, say: short-5, silence: 300, flush, wait: sentence, cancel]
  - name: refill
    copies: limit
    after: filler
    start_ms: 500
    steps: [config, silence: 100, wait: sentence, idle: 700, end]
