name: smallest-chunks
about: Speech in chunks of 20 ms.
exercises: [audio.paced-chunks, audio.speech-gets-sentence, audio.translation-not-empty]
streams:
  - chunk_ms: 20
    steps: [config, say: short-8, silence: 700, say: short-9, silence: 400, end]
---
name: largest-chunks
about: Speech in chunks of 1 s.
exercises: [audio.paced-chunks, audio.speech-gets-sentence]
streams:
  - chunk_ms: 1000
    steps: [config, say: short-11, silence: 1100, say: short-12, silence: 400, end]
---
name: uneven-chunks
about: Speech in chunks of varying size.
exercises: [audio.paced-chunks, audio.speech-gets-sentence]
streams:
  - chunk_ms: [20, 330, 57, 640, 21, 100]
    steps: [config, say: short-13, silence: 700, say: short-14, silence: 400, end]
---
name: stall-and-catch-up
about: The sender stalls for 2 s in mid-speech, and then sends the delayed audio in a burst.
exercises: [audio.paced-chunks, audio.speech-gets-sentence]
streams:
  - steps: [config, silence: 200, stall: 2000, say: medium-1, silence: 700, say: short-15, silence: 400, end]
---
name: legacy-field
about: Two utterances in the deprecated audio field, with a flush between.
exercises: [audio.legacy-field]
streams:
  - pts: legacy
    steps: [config, say: short-16, silence: 300, flush, wait: sentence, say: short-1, silence: 400, end]
---
name: zero-pts
about: Every chunk has both PTS at 0.
exercises: [audio.zero-pts]
streams:
  - pts: zero
    steps: [config, say: short-2, silence: 700, say: short-3, silence: 400, end]
---
name: last-sample-pts
about: pts_end_ms is the time of a chunk's last sample, not of the next chunk's first.
exercises: [audio.last-sample-pts, pts.follows-client-clock]
streams:
  - pts: last
    pts_origin_ms: 5000
    steps: [config, say: short-4, silence: 700, say: short-5, silence: 400, end]
---
name: odd-chunks
about: Chunks of 5 ms with an empty one among them, and chunks of 3 s and 10 s.
exercises: [audio.odd-chunks]
streams:
  - name: tiny
    chunk_ms: 5
    steps: [config, silence: 50, bad_audio: empty, say: short-6, silence: 400, end]
  - name: huge
    chunk_ms: 3000
    steps: [config, say: medium-2, silence: 400, end]
  - name: largest
    chunk_ms: 10000
    steps: [config, say: medium-3, silence: 7000, end]
---
name: no-speech
about: Silence, faint noise and a tone.
exercises: [audio.no-speech-no-sentence]
streams:
  - name: quiet
    steps: [config, silence: 1500, flush, noise: 2000, flush, silence: 300, end]
  - name: tone
    steps: [config, silence: 200, tone: 2000, silence: 800, end]
---
name: bad-audio
about: A partial sample, NaN and infinity, each on its own stream, next to a valid stream.
exercises: [audio.bad-audio-does-not-hang, audio.bad-audio-spares-others, audio.bad-audio-refused]
# Isolated, so that a server that this input disrupts does not fail other scenarios too.
alone: true
streams:
  - name: bystander
    steps: [config, say: short-9, silence: 200, end]
  - name: partial-sample
    steps: [config, silence: 100, bad_audio: partial-sample, silence: 100, end, half_close]
  - name: nan
    after: partial-sample
    steps: [config, silence: 100, bad_audio: nan, silence: 100, end, half_close]
  - name: infinity
    after: nan
    steps: [config, silence: 100, bad_audio: infinity, silence: 100, end, half_close]
