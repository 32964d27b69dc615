name: tokens-around-speech
about: A token before an utterance, and several consecutive tokens after it.
exercises: [tokens.returned-unmodified, tokens.once, tokens.in-order, tokens.in-place]
streams:
  - steps:
      - system
      - token: <speaker name="Zoë O'Neill">
      - silence: 600
      - say: short-11
      - silence: 600
      - token: "{¿Qué  TAL?}"
      - token: "#字幕"
      - token: "<b>100% & \\n</b>"
---
name: tokens-among-words
about: Tokens in mid-sentence and between utterances, in real time and sent in a burst.
exercises: [speech.token-among-words, tokens.returned-unmodified]
streams:
  - name: paced
    steps:
      - system
      - token: {text: <middle>, after_ms: 1500}
      - say: medium-7
      - silence: 400
      - token: <between>
      - silence: 400
      - say: short-12
  - name: burst
    after: paced
    paced: false
    steps:
      - system
      - token: {text: <early>, after_ms: 3000}
      - token: {text: <late>, after_ms: 6500}
      - say: long-1
