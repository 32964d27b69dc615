about: Short streams. A third are cancelled, and most of those reconnect and resend audio.
shape: steady
streams: 20
duration_s: 120
rise_s: 5
warmup_s: 10
stream_s: 10
audio: []        # the bundled clips
languages: {}    # the target's first pair
chunk_ms: 100
flush_share: 1
streams_per_connection: 1
cancel_share: 0.33
reconnect_share: 0.7
slos:
  - commit_latency_ms.p95<=3000
  - speech_lag_ms.p95<=12000
  - failed_streams<=0.1%
