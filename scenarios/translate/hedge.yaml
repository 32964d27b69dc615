# Each stream has its own clip, whose words identify its translator calls.
# A fault in one race of four escapes 16 races once in 100 runs, so about that many show the
# tertiary's time, a call after the winner, and a failed tier.
# Start times are staggered, so that one stall of the host cannot invalidate every scenario.
name: hedge-each-winner
about: Each tier wins, in turn, on two streams.
exercises:
  - hedge.not-early
  - hedge.not-late
  - hedge.keeps-running
  - hedge.none-after-winner
  - hedge.first-wins
  - hedge.does-not-wait-for-losers
  - hedge.no-loser-text
  - hedge.status-tells-winner
  - hedge.losers-dropped
streams:
  - name: first
    steps:
      - config
      - race: {say: race-1, primary: {delays: 1, ms: 2000}}
      - race:
          say: race-1
          primary: {does: hang}
          secondary: {delays: 1, ms: 1500}
          tertiary: {ms: 150}
      - race: {say: race-1}
      - race: {say: race-1, primary: {delays: 1, ms: 2000}}
      - end
  - name: second
    start_ms: 300
    steps:
      - config
      - race:
          say: race-2
          primary: {delays: 2, ms: 2000}
          secondary: {delays: 1, ms: 2000}
          tertiary: {ms: 150}
      - race: {say: race-2, primary: {delays: 1, ms: 2000}}
      - race:
          say: race-2
          primary: {delays: 2, ms: 2000}
          secondary: {does: empty}
          tertiary: {ms: 150}
      - race: {say: race-2, primary: {delays: 1, ms: 2000}}
      - end
---
name: hedge-slow-winner
about: The primary or the secondary wins after all tiers are called. Later races are independent.
exercises:
  - hedge.not-early
  - hedge.not-late
  - hedge.keeps-running
  - hedge.none-after-winner
  - hedge.first-wins
  - hedge.does-not-wait-for-losers
  - hedge.no-loser-text
  - hedge.status-tells-winner
  - hedge.losers-dropped
streams:
  - name: first
    start_ms: 700
    steps:
      - config
      - race:
          say: race-4
          primary: {delays: 2, ms: 400}
          secondary: {delays: 1, ms: 1800}
          tertiary: {ms: 1800}
      - race: {say: race-4}
      - race: {say: race-4, primary: {delays: 1, ms: 2000}}
      - end
  - name: second
    steps:
      - config
      - race:
          say: race-6
          primary: {does: hang}
          secondary: {delays: 1, ms: 400}
          tertiary: {ms: 1800}
      - race: {say: race-6, primary: {delays: 1, ms: 2000}}
      - race:
          say: race-6
          primary: {delays: 2, ms: 2000}
          secondary: {does: blank}
          tertiary: {ms: 150}
      - race: {say: race-6, primary: {delays: 1, ms: 2000}}
      - end
---
name: hedge-failing-tiers
about: Tiers return empty text, are throttled or abort, both after a delay and immediately.
exercises:
  - hedge.not-early
  - hedge.not-late
  - hedge.first-wins
  - hedge.failure-does-not-win
  - hedge.no-loser-text
  - hedge.status-tells-winner
streams:
  - name: first
    steps:
      - config
      - race:
          say: race-3
          primary: {does: empty, delays: 2, ms: 300}
          secondary: {does: blank, delays: 1, ms: 400}
          tertiary: {ms: 500}
      - race: {say: race-3, primary: {does: empty, delays: 1, ms: 100}, secondary: {ms: 200}}
      - race:
          say: race-3
          primary: {does: drop, delays: 2, ms: 300}
          secondary: {delays: 1, ms: 400}
          tertiary: {does: empty}
      - end
  - name: second
    start_ms: 200
    steps:
      - config
      - race: {say: race-5, primary: {does: throttle}, secondary: {does: drop, ms: 200}}
      - race: {say: race-5, primary: {does: empty, delays: 1, ms: 100}, secondary: {ms: 200}}
      - race: {say: race-5, primary: {does: empty, delays: 1, ms: 100}, secondary: {ms: 200}}
      - race:
          say: race-5
          primary: {delays: 2, ms: 2000}
          secondary: {does: empty}
          tertiary: {ms: 150}
      - end
---
name: hedge-concurrent
about: Three streams have their races at the same time, so each tier has concurrent calls.
exercises:
  - hedge.not-early
  - hedge.not-late
  - hedge.keeps-running
  - hedge.none-after-winner
  - hedge.first-wins
  - hedge.does-not-wait-for-losers
  - hedge.no-loser-text
  - hedge.status-tells-winner
  - hedge.losers-dropped
streams:
  - name: first
    steps:
      - config
      - race:
          say: race-7
          primary: {delays: 2, ms: 2000}
          secondary: {delays: 1, ms: 2000}
          tertiary: {ms: 150}
      - race:
          say: race-7
          primary: {delays: 2, ms: 2000}
          secondary: {does: drop, delays: 1, ms: 100}
          tertiary: {ms: 200}
      - race: {say: race-7, primary: {delays: 1, ms: 2000}}
      - race:
          say: race-7
          primary: {delays: 2, ms: 2000}
          secondary: {delays: 1, ms: 2000}
          tertiary: {ms: 150}
      - end
  - name: second
    steps:
      - config
      - race:
          say: race-8
          primary: {delays: 2, ms: 2000}
          secondary: {delays: 1, ms: 2000}
          tertiary: {ms: 150}
      - race:
          say: race-8
          primary: {delays: 2, ms: 2000}
          secondary: {does: drop, delays: 1, ms: 100}
          tertiary: {ms: 200}
      - race: {say: race-8, primary: {delays: 1, ms: 2000}}
      - race:
          say: race-8
          primary: {delays: 2, ms: 2000}
          secondary: {delays: 1, ms: 2000}
          tertiary: {ms: 150}
      - end
  - name: third
    steps:
      - config
      - race:
          say: race-9
          primary: {delays: 2, ms: 2000}
          secondary: {delays: 1, ms: 2000}
          tertiary: {ms: 150}
      - race:
          say: race-9
          primary: {delays: 2, ms: 2000}
          secondary: {does: drop, delays: 1, ms: 100}
          tertiary: {ms: 200}
      - race: {say: race-9, primary: {delays: 1, ms: 2000}}
      - race: {say: race-9, primary: {does: empty, delays: 1, ms: 100}, secondary: {ms: 200}}
      - end
---
name: hedge-all-fail
about: Every tier fails. The next sentence is then hedged independently.
exercises: [hedge.all-failed]
streams:
  - start_ms: 1100
    steps:
      - config
      - race:
          say: race-10
          primary: {does: throttle, delays: 2, ms: 300}
          secondary: {does: drop, delays: 1, ms: 300}
          tertiary: {does: throttle}
      - race:
          say: race-10
          primary: {does: hang}
          secondary: {does: hang}
      - end
