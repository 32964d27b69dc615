name: long-utterance
about: One continuous sentence of nearly 10 s.
exercises:
  - speech.words-match
  - speech.target-language
  - speech.translation-matches
  - speech.error-rate
  - speech.no-loops
  - speech.clean-text
  - audio.speech-gets-sentence
streams:
  - steps: [config, say: long-1, silence: 300, end]
---
name: questions
about: Two questions, which must be translated and not answered.
exercises: [speech.plausible-translation, speech.words-match]
streams:
  - steps: [config, say: question-1, silence: 300, flush, say: question-2, silence: 300, end]
---
name: end-at-last-word
about: End immediately follows the last word of three clips; each also runs with trailing silence.
exercises: [speech.end-keeps-last-words]
streams:
  - name: padded
    steps:
      - config
      - say: short-5
      - silence: 800
      - say: short-14
      - silence: 800
      - say: medium-7
      - silence: 800
      - end
  - name: cut-1
    steps: [config, say: short-5, end]
  - name: cut-2
    after: cut-1
    steps: [config, say: short-14, end]
  - name: cut-3
    after: cut-2
    steps: [config, say: medium-7, end]
