about: Streams are added at a constant rate over 90% of the run.
shape: ramp
streams: 100
duration_s: 600
rise_s: 10
warmup_s: 20
stream_s: 120
audio: []        # the bundled clips
languages: {}    # the target's first pair
chunk_ms: 100
flush_share: 1
streams_per_connection: 1
slos:
  - commit_latency_ms.p95<=3000
  - speech_lag_ms.p95<=12000
  - failed_streams<=0.1%
