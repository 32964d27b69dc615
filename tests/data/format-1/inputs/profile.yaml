format: 1
name: stored
about: Every key of a profile.
shape: steady
streams: 3
duration_s: 6
rise_s: 0.5
warmup_s: 1
stream_s: 30
audio: []
languages: {"en:ja": 3, "en:de": 1}
chunk_ms: 200
flush_share: 0.9
cancel_share: 0.1
reconnect_share: 0.5
streams_per_connection: 2
collapse_s: 60
seed: 7
slos:
  - commit_latency_ms.p50<=3000
  - speech_lag_ms.max<=20000
  - failed_streams<=1%
  - streams_within_slo>=0.5
