about: Long streams for 12 hours, to detect leaks and drift.
shape: steady
streams: 20
duration_s: 43200
rise_s: 30
warmup_s: 60
stream_s: 1200
audio: []        # the bundled clips
languages: {}    # the target's first pair
chunk_ms: 100
flush_share: 0.5
streams_per_connection: 1
collapse_s: 300
slos:
  - commit_latency_ms.p95<=3000
  - speech_lag_ms.p95<=12000
  - failed_streams<=0.1%
