name: utterances
about: Three concurrent streams, each with two different utterances.
exercises:
  - transcribe.speech-gets-text
  - transcribe.ongoing-text
  - transcribe.segments-end
  - transcribe.half-close-ends
  - speech.words-match
  - speech.consolidated-once
  - speech.no-foreign-words
  - speech.error-rate
  - systems.limit-is-stable
streams:
  - {name: first, steps: [system, say: short-1, silence: 900, say: medium-1]}
  - {name: second, steps: [system, say: medium-2, silence: 900, say: short-2]}
  - {name: third, steps: [system, say: short-3, silence: 900, say: medium-3]}
---
name: packet-sizes
about: Small packets sent without pacing, large packets, and uneven packets that split samples.
exercises: [transcribe.any-packet-size, speech.words-match]
streams:
  - {name: small, packet_bytes: 250, paced: false, steps: [system, say: short-4]}
  - {name: large, after: small, packet_bytes: 64000, steps: [system, say: medium-4]}
  - {name: odd, after: large, packet_bytes: 1601, steps: [system, say: short-5]}
  - name: uneven
    after: odd
    packet_bytes: [1, 3199, 2, 777, 9001, 3]
    steps: [system, say: short-6]
---
name: unknown-system
about: The first message names a system that is not listed.
exercises: [transcribe.unknown-system, transcribe.error-has-details]
streams:
  - steps: [unknown_system, silence: 200]
---
name: wrong-format
about: Messages out of order, and audio that ends inside a sample.
exercises: [transcribe.wrong-format]
streams:
  - {name: audio-first, steps: [silence: 200]}
  - {name: token-first, after: audio-first, steps: [token: <first>, half_close]}
  - {name: second-system, after: token-first, steps: [system, silence: 100, system]}
  - {name: half-sample, after: second-system, steps: [system, silence: 100, half_sample]}
---
name: empty-packet
about: An empty packet is sent in mid-sentence, and nothing more until eos.
exercises: [transcribe.empty-packet-ends-segment]
streams:
  - steps: [system, begin_saying: medium-5, empty, wait: eos, silence: 300, say: short-7]
---
name: half-close
about: The client half-closes with speech pending, and on another stream with no audio at all.
exercises: [transcribe.half-close-ends]
streams:
  - {name: pending, steps: [system, say: short-8, half_close]}
  - {name: no-audio, after: pending, steps: [system, half_close]}
---
name: cancel-beside-a-bystander
about: One stream is cancelled and one loses its connection, in mid-speech, while a third continues.
exercises: [transcribe.speech-gets-text]
streams:
  - {name: bystander, steps: [system, say: medium-6]}
  - {name: cancelled, steps: [system, begin_saying: short-9, cancel]}
  - {name: dropped, after: cancelled, steps: [system, begin_saying: short-10, drop]}
---
name: long-stream
about: Two minutes with a long silence, and tokens late in the stream.
suite: full
exercises: [transcribe.speech-gets-text, speech.token-among-words, speech.consolidated-once]
streams:
  - steps:
      - system
      - say: long-1
      - silence: 800
      - say: long-2
      - silence: 45000
      - token: <after-silence>
      - say: medium-7
      - silence: 45000
      - token: {text: <late>, after_ms: 1500}
      - say: medium-8
