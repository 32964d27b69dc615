name: unbroken-speech
about: More than a minute of speech with only short pauses and no flush.
suite: full
exercises: [audio.commits-steadily, audio.speech-gets-sentence, speech.error-rate]
streams:
  - steps:
      - config
      - say: long-1
      - silence: 100
      - say: long-2
      - silence: 100
      - say: medium-1
      - silence: 100
      - say: medium-2
      - silence: 100
      - say: medium-3
      - silence: 100
      - say: medium-4
      - silence: 100
      - say: medium-5
      - silence: 100
      - say: medium-6
      - silence: 100
      - say: medium-7
      - silence: 100
      - say: medium-8
      - silence: 100
      - say: long-2
      - silence: 100
      - say: long-1
      - silence: 100
      - end
---
name: minutes-with-pauses
about: Two minutes of utterances and pauses of many lengths, with a large PTS origin.
suite: full
exercises: [pts.overlaps-speech, pts.edges-near-speech, speech.first-words-kept]
streams:
  - pts_origin_ms: 1800000000000
    chunk_ms: 33
    steps:
      - config
      - say: short-1
      - silence: 800
      - say: short-2
      - silence: 1500
      - say: short-3
      - silence: 3000
      - say: short-4
      - silence: 700
      - say: short-5
      - silence: 6000
      - say: short-6
      - silence: 1000
      - say: short-7
      - silence: 12000
      - say: short-8
      - silence: 900
      - say: short-9
      - silence: 2000
      - say: short-10
      - silence: 4000
      - say: short-11
      - silence: 800
      - say: short-12
      - silence: 45000
      - say: short-13
      - silence: 1200
      - say: short-14
      - silence: 2500
      - say: short-15
      - silence: 700
      - say: short-16
      - silence: 500
      - end
---
name: quiet-stream
about: No request is sent for 10 s between two utterances.
suite: full
exercises: [audio.speech-gets-sentence, flush.stream-stays-open]
streams:
  - steps: [config, say: medium-1, silence: 300, flush, idle: 10000, say: medium-2, silence: 300, end]
---
name: half-minute-of-utterances
about: Sixteen flushed utterances, which take over 30 s, 1,500 chunks and 2 MiB.
full_if_simulated: true
exercises: [audio.speech-gets-sentence]
streams:
  - chunk_ms: 20
    steps:
      - config
      - backlog: 2000
      - silence: 400
      - say: short-1
      - silence: 300
      - flush
      - say: short-2
      - silence: 300
      - flush
      - say: short-3
      - silence: 300
      - flush
      - say: short-4
      - silence: 300
      - flush
      - wait: sentence
      - say: short-5
      - silence: 300
      - flush
      - say: short-6
      - silence: 300
      - flush
      - say: short-7
      - silence: 300
      - flush
      - say: short-8
      - silence: 300
      - flush
      - wait: sentence
      - say: short-9
      - silence: 300
      - flush
      - say: short-10
      - silence: 300
      - flush
      - say: short-11
      - silence: 300
      - flush
      - say: short-12
      - silence: 300
      - flush
      - wait: sentence
      - say: short-13
      - silence: 300
      - flush
      - say: short-14
      - silence: 300
      - flush
      - say: short-15
      - silence: 300
      - flush
      - say: short-16
      - silence: 300
      - flush
      - wait: sentence
      - end
---
name: half-minute-unbroken
about: Speech without a pause or a flush, for longer than a recogniser's usual window of 30 s.
full_if_simulated: true
exercises: [audio.speech-gets-sentence]
streams:
  - steps:
      - config
      - backlog: 2000
      - say: long-1
      - say: medium-1
      - say: medium-2
      - say: long-2
      - say: medium-3
      - say: medium-4
      - silence: 300
      - end
---
name: half-minute-of-quiet
about: No request for 12 s after one utterance, and 12 s of silence after the next.
full_if_simulated: true
exercises: [audio.speech-gets-sentence]
streams:
  - steps:
      - config
      - say: short-1
      - silence: 300
      - flush
      - idle: 12000
      - say: short-2
      - silence: 12000
      - say: short-5
      - silence: 300
      - flush
      - wait: sentence
      - end
---
name: unpunctuated-speech
about: Unbroken speech at half its level, which the simulated engine transcribes with no full stop.
suite: full
exercises: [audio.commits-steadily]
streams:
  - gain: 0.5
    steps: [config, say: long-1, say: long-2, say: long-1, say: medium-1, silence: 900, end]
