format: 1
name: stored-keys
about: Every key of a scenario and of a stream.
exercises: [flush.brings-sentence]
suite: quick
alone: false
needs: []
streams:
  - name: first
    start_ms: 50
    copies: 1
    chunk_ms: [200, 300]
    pts_origin_ms: 5000
    pts: last
    steps:
      - config: {pair: first, session_id: unique, diarization: false, whisper_model: none}
      - say: short-1
      - silence: 300
      - flush
      - wait: sentence
      - gap: 5000
      - idle: 100
      - say: short-2
      - silence: 300
      - end
      - half_close
  - name: second
    after: first
    chunk_ms: 200
    pts: next
    steps: [config, tone: 200, noise: 200, cancel]
---
name: stored-race
exercises: [hedge.first-wins]
streams:
  - chunk_ms: 250
    steps:
      - config
      - race:
          say: race-1
          primary: {does: hang}
          secondary: {does: answer, delays: 1, ms: 400}
          tertiary: {does: throttle}
      - end
---
name: stored-stop
alone: true
streams:
  - chunk_ms: 200
    steps: [config, silence: 200, stop_server, wait: close]
---
name: stored-steps
about: The steps and values that the other scenarios leave out.
suite: full
alone: true
streams:
  - name: own-audio
    pts: zero
    steps:
      - config: {pair: second, session_id: shared, diarization: true, whisper_model: known}
      - say: {file: hello.flac, text: Hello there my friend}
      - stall: 500
      - control: {flush: true, end: true}
  - name: legacy
    pts: legacy
    steps:
      - config: {session_id: empty, whisper_model: unknown}
      - begin_saying: short-1
      - wait: neighbour
      - drop
  - name: unserved
    copies: limit
    steps: [config: {pair: "en:zz"}, wait: refusal]
  - name: bad-audio
    steps:
      - config
      - bad_audio: empty
      - bad_audio: nan
      - bad_audio: infinity
      - bad_audio: partial-sample
  - name: failing-tiers
    steps:
      - config
      - race: {say: race-2, primary: {does: empty}, secondary: {does: blank}, tertiary: {does: drop}}
