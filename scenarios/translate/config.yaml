name: empty-session-id
about: The config has no session_id.
exercises: [config.empty-session-id]
streams:
  - steps: [config: {session_id: empty}, say: short-1, silence: 400, end, half_close]
---
name: two-voices
about: Two speakers alternate, with diarization enabled.
exercises: [config.diarization, speech.stable-speakers]
streams:
  - steps:
      - config: {diarization: true}
      - say: short-3
      - silence: 700
      - say: short-4
      - silence: 700
      - say: short-5
      - silence: 700
      - say: short-6
      - silence: 300
      - end
---
name: known-model
about: The config names a whisper_model that the target is configured to have.
exercises: [config.known-model]
streams:
  - steps: [config: {whisper_model: known}, say: short-2, silence: 400, end]
---
name: unknown-model
about: The config names a whisper_model that does not exist.
exercises: [config.unknown-model]
streams:
  - steps: [config: {whisper_model: unknown}, say: short-7, silence: 400, end]
---
name: unserved-language
about: One config names a language that does not exist, and another names none.
exercises: [config.unserved-language]
streams:
  - name: unserved
    steps: [config: {pair: "en:zz"}, wait: refusal]
  - name: missing
    steps: [config: {pair: "en:"}, wait: refusal]
