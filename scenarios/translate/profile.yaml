name: profile-update
about: The second pair's hedge delay is changed. Its next stream uses it; the first pair's does not.
exercises: [profile.applies-to-next-stream, profile.that-pair-alone]
streams:
  - name: changed
    start_ms: 500
    steps:
      - config: {pair: second}
      - race: {say: race-11, profile: changed, primary: {does: hang}}
      - race: {say: race-11, profile: changed, primary: {does: hang}}
      - end
  - name: beside
    start_ms: 900
    steps:
      - config
      - race: {say: race-12, profile: beside, primary: {does: hang}}
      - race: {say: race-12, profile: beside, primary: {does: hang}}
      - end
---
name: profile-restart
about: The second pair's hedge delay is changed, and then the server is restarted.
exercises: [profile.survives-restart]
streams:
  - steps:
      - config: {pair: second}
      - race: {say: race-11, profile: restarted, primary: {does: hang}}
      - end
