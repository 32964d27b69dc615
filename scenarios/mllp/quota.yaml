name: quota-runs-out
about: An account with at most 5 s of quota streams for 10 s, and then opens another stream.
exercises: [quota.runs-out, quota.none-left]
streams:
  - {name: spends, account: quota, expect: quota-runs-out, steps: [system, silence: 10000]}
  - {name: again, after: spends, account: quota, expect: no-quota, steps: [system, silence: 200]}
---
name: too-many-at-once
about: An account limited to one stream at a time opens a second.
exercises: [quota.simultaneous]
streams:
  - {name: first, account: concurrent, steps: [system, hold_until: second]}
  - name: second
    start_ms: 1000
    account: concurrent
    expect: too-many-at-once
    steps: [system, silence: 500]
---
name: too-many-today
about: An account with at most two streams left today opens three, one after another.
exercises: [quota.daily]
streams:
  - {name: first, account: daily, steps: [system, silence: 200]}
  - {name: second, after: first, start_ms: 200, account: daily, steps: [system, silence: 200]}
  - name: third
    after: second
    start_ms: 500
    account: daily
    expect: too-many-today
    steps: [system, silence: 200]
