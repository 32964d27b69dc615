name: audio-chunk-before-config
about: A stream opens with speech in audio_chunk and no config.
exercises: [ordering.audio-before-config, ordering.refusal-is-silent, ordering.refusal-has-message]
streams:
  - steps: [say: word-1, wait: refusal]
---
name: legacy-audio-before-config
about: A stream opens with speech in the deprecated audio field and no config.
exercises: [ordering.audio-before-config]
streams:
  - pts: legacy
    steps: [say: word-2, wait: refusal]
---
name: config-comes-second
about: One silent chunk comes first, and the config immediately after it.
exercises: [ordering.audio-before-config]
streams:
  - chunk_ms: 20
    steps: [silence: 20, config, wait: refusal]
---
name: config-then-end
about: A session with no audio at all.
exercises: [ordering.no-audio-closes-ok, end.closes-ok]
streams:
  - steps: [config, end]
---
name: control-before-config
about: A stream opens with a flush.
exercises: [ordering.control-before-config]
streams:
  - steps: [flush, wait: refusal]
---
name: second-config
about: A second config follows some audio.
exercises: [ordering.second-config]
streams:
  - steps: [config, silence: 200, config, wait: refusal]
