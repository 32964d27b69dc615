name: live-view
about: Two utterances, each followed by enough silence for the live transcript to stabilise.
exercises: [live.text-only-grows, live.rate, live.rows-agree, live.commit-leaves-flight]
streams:
  - steps:
      - config
      - say: short-6
      - silence: 300
      - flush
      - wait: sentence
      - say: medium-8
      - silence: 300
      - flush
      - wait: sentence
      - silence: 3400
      - end
---
name: live-speech-after-commit
about: 10 s of speech follow a commit, so that the trailing row keeps changing after it.
exercises: [live.commit-drains-row, live.valid-times, live.plausible-size]
streams:
  - steps: [config, say: short-10, silence: 300, flush, wait: sentence, say: long-2, silence: 300, end]
