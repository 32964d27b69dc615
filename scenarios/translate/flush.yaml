name: flush-each-utterance
about: Three utterances, each flushed 300 ms after its last word, with a wait for its sentence.
exercises:
  - flush.brings-sentence
  - flush.stream-stays-open
  - flush.no-repeat
  - pts.no-reach-back
  - pts.spans-in-order
  - speech.last-words-at-flush
streams:
  - pts_origin_ms: 1000
    steps:
      - config
      - say: short-1
      - silence: 300
      - flush
      - wait: sentence
      - say: short-6
      - silence: 300
      - flush
      - wait: sentence
      - say: short-7
      - silence: 300
      - flush
      - wait: sentence
      - end
---
name: flush-without-pause
about: A flush immediately after the last word, of two sentences and of one word.
exercises: [flush.without-pause]
streams:
  - steps:
      - config
      - say: short-3
      - flush
      - wait: sentence
      - silence: 300
      - say: short-4
      - flush
      - wait: sentence
      - silence: 300
      - say: word-1
      - silence: 300
      - flush
      - wait: sentence
      - end
---
name: flush-nothing-pending
about: A flush before any audio, and another after the sentence is received.
exercises: [flush.nothing-pending, flush.no-repeat]
streams:
  - steps:
      - config
      - flush
      - idle: 700
      - say: short-8
      - silence: 300
      - flush
      - wait: sentence
      - idle: 300
      - flush
      - idle: 1000
      - end
---
name: flush-against-silence
about: The same utterance three times, twice ended by a flush and once by silence.
exercises: [flush.is-quicker, flush.no-repeat, audio.speech-gets-sentence]
streams:
  - steps:
      - config
      - say: short-9
      - silence: 300
      - flush
      - wait: sentence
      - say: short-9
      - silence: 300
      - flush
      - wait: sentence
      - say: short-9
      - silence: 3500
      - end
