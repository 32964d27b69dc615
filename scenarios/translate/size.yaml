name: over-one-mebibyte
about: Two streams each send over 1 MiB of audio, which is nginx's default limit on a request.
exercises: [lifecycle.no-size-limit]
streams:
  - name: usual-chunks
    pts_origin_ms: 12000000
    steps: [config, say: short-2, silence: 14000, say: short-6, silence: 300, end]
  - name: long-chunks
    chunk_ms: 500
    pts_origin_ms: 13000000
    steps: [config, silence: 15500, say: short-7, silence: 500, end]
