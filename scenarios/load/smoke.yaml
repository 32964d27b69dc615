about: A few streams for under 30 s, to verify the load test set-up.
shape: steady
streams: 8
duration_s: 26
rise_s: 1
warmup_s: 1
stream_s: 26
audio: []        # the bundled clips
languages: {}    # the target's first pair
chunk_ms: 100
flush_share: 1
streams_per_connection: 1
slos:
  - commit_latency_ms.p90<=3000
  - speech_lag_ms.p95<=12000
  - failed_streams<=0
