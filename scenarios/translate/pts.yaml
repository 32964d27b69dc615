name: pts-from-zero
about: Speech after leading silence, with PTS starting at 0.
exercises:
  - pts.start-not-after-end
  - pts.follows-client-clock
  - pts.overlaps-speech
  - pts.edges-near-speech
  - pts.edges-exact
  - schema.replies-parse
streams:
  - steps: [config, silence: 2000, say: medium-3, silence: 900, end]
---
name: pts-past-32-bits
about: PTS passes 2^32 ms in the first utterance.
exercises: [pts.follows-client-clock, pts.overlaps-speech]
streams:
  - pts_origin_ms: 4294966296
    steps: [config, say: short-7, silence: 700, say: short-8, silence: 400, end]
---
name: pts-epoch
about: PTS is in milliseconds since the Unix epoch.
exercises: [pts.follows-client-clock, pts.overlaps-speech]
streams:
  - pts_origin_ms: 1800000012345
    steps: [config, say: short-9, silence: 700, say: short-11, silence: 400, end]
---
name: pts-gaps
about: PTS jumps ahead between utterances, with a flush and without.
exercises: [pts.follows-client-clock, pts.overlaps-speech, pts.no-reach-back]
streams:
  - pts_origin_ms: 70000
    steps:
      - config
      - say: short-12
      - silence: 300
      - flush
      - wait: sentence
      - gap: 30000
      - say: short-13
      - silence: 900
      - gap: 5000
      - silence: 200
      - say: short-14
      - silence: 300
      - end
---
name: pts-through-pauses
about: Utterances with long pauses between, so that a server clock that skips silence drifts.
exercises: [pts.overlaps-speech, audio.commits-steadily, speech.first-words-kept]
streams:
  - pts_origin_ms: 86400000
    steps:
      - config
      - say: short-15
      - silence: 2300
      - say: short-16
      - silence: 2000
      - say: short-2
      - silence: 300
      - end
---
name: long-then-short
about: One word follows a long utterance, and its sentence must not arrive first.
exercises: [pts.spans-in-order]
streams:
  - steps: [config, say: medium-4, silence: 300, flush, say: word-3, flush, say: short-5, end]
---
name: pts-during-later-speech
about: Speech continues after a flush, so the sentence arrives while later speech is being sent.
exercises: [pts.end-follows-speech]
streams:
  - steps: [config, say: short-8, silence: 300, flush, say: long-1, silence: 300, end]
