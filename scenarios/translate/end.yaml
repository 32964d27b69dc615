name: end-with-speech-pending
about: End is sent 300 ms after the last word, and the client does not half-close.
exercises: [end.emits-pending, end.closes-ok, end.needs-no-half-close]
streams:
  - steps: [config, say: short-11, silence: 300, end]
---
name: end-then-half-close
about: The client half-closes immediately after end, as the specification's first example does.
exercises: [end.emits-pending, end.closes-ok]
streams:
  - steps: [config, say: short-12, silence: 200, end, half_close]
---
name: flush-and-end-together
about: One control has both flags set.
exercises: [end.with-flush, end.emits-pending]
streams:
  - steps: [config, say: short-13, silence: 300, control: {flush: true, end: true}]
---
name: audio-after-end
about: A second utterance is sent immediately after end.
exercises: [end.ignores-later-audio]
streams:
  - steps: [config, say: short-14, silence: 300, end, silence: 500, say: short-15, silence: 700]
---
name: empty-control
about: A control with neither flag set follows pending speech, after two different waits.
exercises: [end.empty-control]
streams:
  - steps:
      - config
      - say: short-16
      - idle: 500
      - control: {}
      - idle: 800
      - flush
      - wait: sentence
      - say: short-2
      - idle: 1800
      - control: {}
      - idle: 800
      - end
