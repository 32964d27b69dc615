<?xml version='1.0' encoding='utf-8'?>
<testsuites>
  <testsuite name="hibiki-harness check" time="11.78" timestamp="2027-01-09T12:25:02+00:00" tests="153" failures="5" errors="0" skipped="109">
    <properties>
      <property name="date" value="2027-01-09 12:25:02 UTC" />
      <property name="target" value="bundled 127.0.0.1:41321, schema from the bundled proto, engine simulated+aws" />
      <property name="protocol" value="translate" />
      <property name="suite" value="quick" />
      <property name="languages" value="en:ja" />
      <property name="options" value="max_streams=100, whisper_models=[&quot;simulated&quot;], hedge_delay_s=0.5, pairs=[&quot;en:ja&quot;,&quot;en:de&quot;,&quot;en:fr&quot;,&quot;en:es&quot;,&quot;en:ro&quot;]" />
      <property name="bounds" value="all defaults" />
      <property name="versions" value="python 3.14.8, hibiki-harness 0.1.0, grpcio 1.86.1, protobuf 7.37.1, h2 4.4.1, locust 2.49.0" />
    </properties>
    <testcase classname="run" name="verdict" time="0">
      <failure message="fail, part of the quick suite; 3 rules failed: pts.follows-client-clock, pts.overlaps-speech, pts.no-reach-back; 4 rule groups not evaluated; simulated engine">fail, part of the quick suite; 3 rules failed: pts.follows-client-clock, pts.overlaps-speech, pts.no-reach-back; 4 rule groups not evaluated; simulated engine
The quick suite cannot find faults that take minutes to show. Use --suite full.
Translations came from the harness's translator mock of Bedrock and Translate, which returns reference translations. The run does not measure a real translator's quality or speed.
Hedging is unverified. Sentences by translation_status: 'primary' 100%, a mean of 0.41 s after the speech.
The engine is simulated: no model ran, so real recognition was not measured.</failure>
    </testcase>
    <testcase classname="rules.schema" name="schema.fixed-fields" time="0" />
    <testcase classname="rules.schema" name="schema.sources-agree" time="0" />
    <testcase classname="rules.schema" name="schema.replies-parse" time="0" />
    <testcase classname="rules.ordering" name="ordering.audio-before-config" time="0">
      <skipped message="skipped: excluded by --only">skipped: excluded by --only</skipped>
    </testcase>
    <testcase classname="rules.ordering" name="ordering.no-audio-closes-ok" time="0">
      <skipped message="skipped: excluded by --only">skipped: excluded by --only</skipped>
    </testcase>
    <testcase classname="rules.ordering" name="ordering.refusal-is-silent" time="0">
      <skipped message="skipped: excluded by --only">skipped: excluded by --only</skipped>
    </testcase>
    <testcase classname="rules.ordering" name="ordering.refusal-has-message" time="0">
      <skipped message="skipped: excluded by --only">skipped: excluded by --only</skipped>
    </testcase>
    <testcase classname="rules.ordering" name="ordering.control-before-config" time="0">
      <skipped message="skipped: excluded by --only">skipped: excluded by --only</skipped>
    </testcase>
    <testcase classname="rules.ordering" name="ordering.second-config" time="0">
      <skipped message="skipped: excluded by --only">skipped: excluded by --only</skipped>
    </testcase>
    <testcase classname="rules.config" name="config.empty-session-id" time="0">
      <skipped message="skipped: excluded by --only">skipped: excluded by --only</skipped>
    </testcase>
    <testcase classname="rules.config" name="config.diarization" time="0">
      <skipped message="skipped: excluded by --only">skipped: excluded by --only</skipped>
    </testcase>
    <testcase classname="rules.config" name="config.known-model" time="0">
      <skipped message="skipped: excluded by --only">skipped: excluded by --only</skipped>
    </testcase>
    <testcase classname="rules.config" name="config.unknown-model" time="0">
      <skipped message="skipped: excluded by --only">skipped: excluded by --only</skipped>
    </testcase>
    <testcase classname="rules.config" name="config.unserved-language" time="0">
      <skipped message="skipped: excluded by --only">skipped: excluded by --only</skipped>
    </testcase>
    <testcase classname="rules.audio" name="audio.paced-chunks" time="0" />
    <testcase classname="rules.audio" name="audio.legacy-field" time="0">
      <skipped message="skipped: excluded by --only">skipped: excluded by --only</skipped>
    </testcase>
    <testcase classname="rules.audio" name="audio.zero-pts" time="0">
      <skipped message="skipped: excluded by --only">skipped: excluded by --only</skipped>
    </testcase>
    <testcase classname="rules.audio" name="audio.last-sample-pts" time="0">
      <skipped message="skipped: excluded by --only">skipped: excluded by --only</skipped>
    </testcase>
    <testcase classname="rules.audio" name="audio.speech-gets-sentence" time="0" />
    <testcase classname="rules.audio" name="audio.translation-not-empty" time="0" />
    <testcase classname="rules.audio" name="audio.odd-chunks" time="0">
      <skipped message="skipped: excluded by --only">skipped: excluded by --only</skipped>
    </testcase>
    <testcase classname="rules.audio" name="audio.commits-steadily" time="0" />
    <testcase classname="rules.audio" name="audio.no-speech-no-sentence" time="0">
      <skipped message="skipped: excluded by --only">skipped: excluded by --only</skipped>
    </testcase>
    <testcase classname="rules.audio" name="audio.bad-audio-does-not-hang" time="0">
      <skipped message="skipped: excluded by --only">skipped: excluded by --only</skipped>
    </testcase>
    <testcase classname="rules.audio" name="audio.bad-audio-spares-others" time="0">
      <skipped message="skipped: excluded by --only">skipped: excluded by --only</skipped>
    </testcase>
    <testcase classname="rules.audio" name="audio.bad-audio-refused" time="0">
      <skipped message="skipped: excluded by --only">skipped: excluded by --only</skipped>
    </testcase>
    <testcase classname="rules.pts" name="pts.start-not-after-end" time="0" />
    <testcase classname="rules.pts" name="pts.follows-client-clock" time="0">
      <failure message="fail: src_pts_start_ms and src_pts_end_ms lie within the PTS range that the client had sent when the sentence arrived.">fail: src_pts_start_ms and src_pts_end_ms lie within the PTS range that the client had sent when the sentence arrived.

expected  src_pts within the PTS range sent so far (70000-104760 ms), outside the gap at 72060-102060 ms
observed  src_pts 72060-74140 ms
where     pts-gaps, stream main at 4.878 s
          2.118 s  waited 0.06 s for a sentence
          2.118 s  annotation: speech at 102060-104140 ms 'The birds are singing in the forest.'
          4.799 s  received live update, unchanged
          4.819 s  sent audio 104660-104760 ms
          4.878 s  received sentence 'The birds are singing in the forest.' -&gt; '鳥たちが森で歌っています。', 72060-74140 ms, 'primary'
          5.200 s  received live update, 2 rows, ending 'The woman cleans the wooden table.' | 'The birds are singing in the forest.'
          5.299 s  sent audio 110140-110240 ms
session   2d24ebcf-4c7b-4a3a-beca-0682d65f528e
trace     traces/pts-gaps/main.jsonl
rerun     hibiki-harness check bundled --fault pts-ignores-gaps --only pts-gaps

expected  src_pts within the PTS range sent so far (70000-112110 ms), outside the gap at 72060-102060 ms
observed  src_pts 75240-76810 ms
where     pts-gaps, stream main at 7.226 s
          7.000 s  received live update, unchanged
          7.169 s  sent audio 112040-112110 ms
          7.169 s  sent end
          7.199 s  received live update, 3 rows, ending 'The birds are singing in the forest.' | 'The soldiers defend their city.'
          7.226 s  received sentence 'The soldiers defend their city.' -&gt; '兵士たちは自分たちの街を守ります。', 75240-76810 ms, 'primary'
          7.227 s  received live update, 3 rows, ending 'The birds are singing in the forest.' | 'The soldiers defend their city.'
          7.227 s  closed with OK
session   2d24ebcf-4c7b-4a3a-beca-0682d65f528e
trace     traces/pts-gaps/main.jsonl
rerun     hibiki-harness check bundled --fault pts-ignores-gaps --only pts-gaps</failure>
    </testcase>
    <testcase classname="rules.pts" name="pts.overlaps-speech" time="0">
      <failure message="fail: A sentence's src_pts range overlaps the speech that the sentence translates.">fail: A sentence's src_pts range overlaps the speech that the sentence translates.

expected  a src_pts range that overlaps 'The birds are singing in the forest.' (102060-104140 ms)
observed  sentence 'The birds are singing in the forest.' -&gt; '鳥たちが森で歌っています。', 72060-74140 ms, 'primary'
where     pts-gaps, stream main at 4.878 s
          2.118 s  waited 0.06 s for a sentence
          2.118 s  annotation: speech at 102060-104140 ms 'The birds are singing in the forest.'
          4.799 s  received live update, unchanged
          4.819 s  sent audio 104660-104760 ms
          4.878 s  received sentence 'The birds are singing in the forest.' -&gt; '鳥たちが森で歌っています。', 72060-74140 ms, 'primary'
          5.200 s  received live update, 2 rows, ending 'The woman cleans the wooden table.' | 'The birds are singing in the forest.'
          5.299 s  sent audio 110140-110240 ms
session   2d24ebcf-4c7b-4a3a-beca-0682d65f528e
trace     traces/pts-gaps/main.jsonl
rerun     hibiki-harness check bundled --fault pts-ignores-gaps --only pts-gaps

expected  a src_pts range that overlaps 'The soldiers defend their city.' (110240-111810 ms)
observed  sentence 'The soldiers defend their city.' -&gt; '兵士たちは自分たちの街を守ります。', 75240-76810 ms, 'primary'
where     pts-gaps, stream main at 7.226 s
          7.000 s  received live update, unchanged
          7.169 s  sent audio 112040-112110 ms
          7.169 s  sent end
          7.199 s  received live update, 3 rows, ending 'The birds are singing in the forest.' | 'The soldiers defend their city.'
          7.226 s  received sentence 'The soldiers defend their city.' -&gt; '兵士たちは自分たちの街を守ります。', 75240-76810 ms, 'primary'
          7.227 s  received live update, 3 rows, ending 'The birds are singing in the forest.' | 'The soldiers defend their city.'
          7.227 s  closed with OK
session   2d24ebcf-4c7b-4a3a-beca-0682d65f528e
trace     traces/pts-gaps/main.jsonl
rerun     hibiki-harness check bundled --fault pts-ignores-gaps --only pts-gaps</failure>
    </testcase>
    <testcase classname="rules.pts" name="pts.no-reach-back" time="0">
      <failure message="fail: A sentence's src_pts range does not cover speech that was already delivered before a flush or a pause of 2 s or more.">fail: A sentence's src_pts range does not cover speech that was already delivered before a flush or a pause of 2 s or more.

expected  src_pts_start_ms &gt;= 103540, because the speech up to 104140 ms was already delivered
observed  sentence 'The soldiers defend their city.' -&gt; '兵士たちは自分たちの街を守ります。', 75240-76810 ms, 'primary'
where     pts-gaps, stream main at 7.226 s
          7.000 s  received live update, unchanged
          7.169 s  sent audio 112040-112110 ms
          7.169 s  sent end
          7.199 s  received live update, 3 rows, ending 'The birds are singing in the forest.' | 'The soldiers defend their city.'
          7.226 s  received sentence 'The soldiers defend their city.' -&gt; '兵士たちは自分たちの街を守ります。', 75240-76810 ms, 'primary'
          7.227 s  received live update, 3 rows, ending 'The birds are singing in the forest.' | 'The soldiers defend their city.'
          7.227 s  closed with OK
session   2d24ebcf-4c7b-4a3a-beca-0682d65f528e
trace     traces/pts-gaps/main.jsonl
rerun     hibiki-harness check bundled --fault pts-ignores-gaps --only pts-gaps</failure>
    </testcase>
    <testcase classname="rules.pts" name="pts.edges-near-speech" time="0" />
    <testcase classname="rules.pts" name="pts.end-follows-speech" time="0" />
    <testcase classname="rules.pts" name="pts.spans-in-order" time="0" />
    <testcase classname="rules.pts" name="pts.edges-exact" time="0" />
    <testcase classname="rules.flush" name="flush.brings-sentence" time="0" />
    <testcase classname="rules.flush" name="flush.stream-stays-open" time="0" />
    <testcase classname="rules.flush" name="flush.no-repeat" time="0" />
    <testcase classname="rules.flush" name="flush.without-pause" time="0">
      <skipped message="skipped: excluded by --only">skipped: excluded by --only</skipped>
    </testcase>
    <testcase classname="rules.flush" name="flush.nothing-pending" time="0">
      <skipped message="skipped: excluded by --only">skipped: excluded by --only</skipped>
    </testcase>
    <testcase classname="rules.flush" name="flush.is-quicker" time="0">
      <skipped message="skipped: excluded by --only">skipped: excluded by --only</skipped>
    </testcase>
    <testcase classname="rules.end" name="end.emits-pending" time="0" />
    <testcase classname="rules.end" name="end.closes-ok" time="0" />
    <testcase classname="rules.end" name="end.needs-no-half-close" time="0" />
    <testcase classname="rules.end" name="end.with-flush" time="0">
      <skipped message="skipped: excluded by --only">skipped: excluded by --only</skipped>
    </testcase>
    <testcase classname="rules.end" name="end.ignores-later-audio" time="0">
      <skipped message="skipped: excluded by --only">skipped: excluded by --only</skipped>
    </testcase>
    <testcase classname="rules.end" name="end.empty-control" time="0">
      <skipped message="skipped: excluded by --only">skipped: excluded by --only</skipped>
    </testcase>
    <testcase classname="rules.lifecycle" name="lifecycle.half-close-ends" time="0">
      <skipped message="skipped: excluded by --only">skipped: excluded by --only</skipped>
    </testcase>
    <testcase classname="rules.lifecycle" name="lifecycle.bystander-goes-on" time="0">
      <skipped message="skipped: excluded by --only">skipped: excluded by --only</skipped>
    </testcase>
    <testcase classname="rules.lifecycle" name="lifecycle.new-stream-works" time="0">
      <skipped message="skipped: excluded by --only">skipped: excluded by --only</skipped>
    </testcase>
    <testcase classname="rules.lifecycle" name="lifecycle.replay-is-translated" time="0">
      <skipped message="skipped: excluded by --only">skipped: excluded by --only</skipped>
    </testcase>
    <testcase classname="rules.lifecycle" name="lifecycle.streams-are-isolated" time="0">
      <skipped message="skipped: excluded by --only">skipped: excluded by --only</skipped>
    </testcase>
    <testcase classname="rules.lifecycle" name="lifecycle.reused-session" time="0">
      <skipped message="skipped: excluded by --only">skipped: excluded by --only</skipped>
    </testcase>
    <testcase classname="rules.lifecycle" name="lifecycle.slots-are-freed" time="0">
      <skipped message="skipped: excluded by --only">skipped: excluded by --only</skipped>
    </testcase>
    <testcase classname="rules.lifecycle" name="lifecycle.no-spurious-unavailable" time="0" />
    <testcase classname="rules.lifecycle" name="lifecycle.limit-is-stable" time="0" />
    <testcase classname="rules.lifecycle" name="lifecycle.limit-refuses-promptly" time="0">
      <skipped message="skipped: excluded by --only">skipped: excluded by --only</skipped>
    </testcase>
    <testcase classname="rules.lifecycle" name="lifecycle.limit-status" time="0">
      <skipped message="skipped: excluded by --only">skipped: excluded by --only</skipped>
    </testcase>
    <testcase classname="rules.lifecycle" name="lifecycle.shutdown-status" time="0">
      <skipped message="skipped: excluded by --only">skipped: excluded by --only</skipped>
    </testcase>
    <testcase classname="rules.hedge" name="hedge.not-early" time="0">
      <skipped message="skipped: excluded by --only">skipped: excluded by --only</skipped>
    </testcase>
    <testcase classname="rules.hedge" name="hedge.not-late" time="0">
      <skipped message="skipped: excluded by --only">skipped: excluded by --only</skipped>
    </testcase>
    <testcase classname="rules.hedge" name="hedge.keeps-running" time="0">
      <skipped message="skipped: excluded by --only">skipped: excluded by --only</skipped>
    </testcase>
    <testcase classname="rules.hedge" name="hedge.none-after-winner" time="0">
      <skipped message="skipped: excluded by --only">skipped: excluded by --only</skipped>
    </testcase>
    <testcase classname="rules.hedge" name="hedge.first-wins" time="0">
      <skipped message="skipped: excluded by --only">skipped: excluded by --only</skipped>
    </testcase>
    <testcase classname="rules.hedge" name="hedge.failure-does-not-win" time="0">
      <skipped message="skipped: excluded by --only">skipped: excluded by --only</skipped>
    </testcase>
    <testcase classname="rules.hedge" name="hedge.no-loser-text" time="0">
      <skipped message="skipped: excluded by --only">skipped: excluded by --only</skipped>
    </testcase>
    <testcase classname="rules.hedge" name="hedge.status-tells-winner" time="0">
      <skipped message="skipped: excluded by --only">skipped: excluded by --only</skipped>
    </testcase>
    <testcase classname="rules.hedge" name="hedge.losers-dropped" time="0">
      <skipped message="skipped: excluded by --only">skipped: excluded by --only</skipped>
    </testcase>
    <testcase classname="rules.hedge" name="hedge.all-failed" time="0">
      <skipped message="skipped: excluded by --only">skipped: excluded by --only</skipped>
    </testcase>
    <testcase classname="rules.live" name="live.text-only-grows" time="0" />
    <testcase classname="rules.live" name="live.rate" time="0" />
    <testcase classname="rules.live" name="live.rows-agree" time="0" />
    <testcase classname="rules.live" name="live.commit-leaves-flight" time="0" />
    <testcase classname="rules.live" name="live.valid-times" time="0" />
    <testcase classname="rules.live" name="live.plausible-size" time="0" />
    <testcase classname="rules.live" name="live.commit-drains-row" time="0" />
    <testcase classname="rules.profile" name="profile.applies-to-next-stream" time="0">
      <skipped message="skipped: excluded by --only">skipped: excluded by --only</skipped>
    </testcase>
    <testcase classname="rules.profile" name="profile.that-pair-alone" time="0">
      <skipped message="skipped: excluded by --only">skipped: excluded by --only</skipped>
    </testcase>
    <testcase classname="rules.profile" name="profile.survives-restart" time="0">
      <skipped message="skipped: excluded by --only">skipped: excluded by --only</skipped>
    </testcase>
    <testcase classname="rules.speech" name="speech.words-match" time="0" />
    <testcase classname="rules.speech" name="speech.target-language" time="0" />
    <testcase classname="rules.speech" name="speech.translation-matches" time="0" />
    <testcase classname="rules.speech" name="speech.no-foreign-words" time="0" />
    <testcase classname="rules.speech" name="speech.end-keeps-last-words" time="0">
      <skipped message="skipped: excluded by --only">skipped: excluded by --only</skipped>
    </testcase>
    <testcase classname="rules.speech" name="speech.error-rate" time="0" />
    <testcase classname="rules.speech" name="speech.first-words-kept" time="0" />
    <testcase classname="rules.speech" name="speech.last-words-at-flush" time="0" />
    <testcase classname="rules.speech" name="speech.no-loops" time="0" />
    <testcase classname="rules.speech" name="speech.clean-text" time="0" />
    <testcase classname="rules.speech" name="speech.plausible-translation" time="0" />
    <testcase classname="rules.speech" name="speech.stable-speakers" time="0">
      <skipped message="skipped: excluded by --only">skipped: excluded by --only</skipped>
    </testcase>
    <testcase classname="scenarios" name="schema-check" time="0.0" />
    <testcase classname="scenarios" name="control-stream" time="1.97" />
    <testcase classname="scenarios" name="smallest-chunks" time="0.0">
      <skipped message="skipped: excluded by --only">skipped: excluded by --only</skipped>
    </testcase>
    <testcase classname="scenarios" name="largest-chunks" time="0.0">
      <skipped message="skipped: excluded by --only">skipped: excluded by --only</skipped>
    </testcase>
    <testcase classname="scenarios" name="uneven-chunks" time="0.0">
      <skipped message="skipped: excluded by --only">skipped: excluded by --only</skipped>
    </testcase>
    <testcase classname="scenarios" name="stall-and-catch-up" time="0.0">
      <skipped message="skipped: excluded by --only">skipped: excluded by --only</skipped>
    </testcase>
    <testcase classname="scenarios" name="legacy-field" time="0.0">
      <skipped message="skipped: excluded by --only">skipped: excluded by --only</skipped>
    </testcase>
    <testcase classname="scenarios" name="zero-pts" time="0.0">
      <skipped message="skipped: excluded by --only">skipped: excluded by --only</skipped>
    </testcase>
    <testcase classname="scenarios" name="last-sample-pts" time="0.0">
      <skipped message="skipped: excluded by --only">skipped: excluded by --only</skipped>
    </testcase>
    <testcase classname="scenarios" name="odd-chunks" time="0.0">
      <skipped message="skipped: excluded by --only">skipped: excluded by --only</skipped>
    </testcase>
    <testcase classname="scenarios" name="no-speech" time="0.0">
      <skipped message="skipped: excluded by --only">skipped: excluded by --only</skipped>
    </testcase>
    <testcase classname="scenarios" name="bad-audio" time="0.0">
      <skipped message="skipped: excluded by --only">skipped: excluded by --only</skipped>
    </testcase>
    <testcase classname="scenarios" name="empty-session-id" time="0.0">
      <skipped message="skipped: excluded by --only">skipped: excluded by --only</skipped>
    </testcase>
    <testcase classname="scenarios" name="two-voices" time="0.0">
      <skipped message="skipped: excluded by --only">skipped: excluded by --only</skipped>
    </testcase>
    <testcase classname="scenarios" name="known-model" time="0.0">
      <skipped message="skipped: excluded by --only">skipped: excluded by --only</skipped>
    </testcase>
    <testcase classname="scenarios" name="unknown-model" time="0.0">
      <skipped message="skipped: excluded by --only">skipped: excluded by --only</skipped>
    </testcase>
    <testcase classname="scenarios" name="unserved-language" time="0.0">
      <skipped message="skipped: excluded by --only">skipped: excluded by --only</skipped>
    </testcase>
    <testcase classname="scenarios" name="unbroken-speech" time="0.0">
      <skipped message="skipped: excluded by --only">skipped: excluded by --only</skipped>
    </testcase>
    <testcase classname="scenarios" name="minutes-with-pauses" time="0.0">
      <skipped message="skipped: excluded by --only">skipped: excluded by --only</skipped>
    </testcase>
    <testcase classname="scenarios" name="quiet-stream" time="0.0">
      <skipped message="skipped: excluded by --only">skipped: excluded by --only</skipped>
    </testcase>
    <testcase classname="scenarios" name="end-with-speech-pending" time="0.0">
      <skipped message="skipped: excluded by --only">skipped: excluded by --only</skipped>
    </testcase>
    <testcase classname="scenarios" name="end-then-half-close" time="0.0">
      <skipped message="skipped: excluded by --only">skipped: excluded by --only</skipped>
    </testcase>
    <testcase classname="scenarios" name="flush-and-end-together" time="0.0">
      <skipped message="skipped: excluded by --only">skipped: excluded by --only</skipped>
    </testcase>
    <testcase classname="scenarios" name="audio-after-end" time="0.0">
      <skipped message="skipped: excluded by --only">skipped: excluded by --only</skipped>
    </testcase>
    <testcase classname="scenarios" name="empty-control" time="0.0">
      <skipped message="skipped: excluded by --only">skipped: excluded by --only</skipped>
    </testcase>
    <testcase classname="scenarios" name="flush-each-utterance" time="0.0">
      <skipped message="skipped: excluded by --only">skipped: excluded by --only</skipped>
    </testcase>
    <testcase classname="scenarios" name="flush-without-pause" time="0.0">
      <skipped message="skipped: excluded by --only">skipped: excluded by --only</skipped>
    </testcase>
    <testcase classname="scenarios" name="flush-nothing-pending" time="0.0">
      <skipped message="skipped: excluded by --only">skipped: excluded by --only</skipped>
    </testcase>
    <testcase classname="scenarios" name="flush-against-silence" time="0.0">
      <skipped message="skipped: excluded by --only">skipped: excluded by --only</skipped>
    </testcase>
    <testcase classname="scenarios" name="hedge-each-winner" time="0.0">
      <skipped message="skipped: excluded by --only">skipped: excluded by --only</skipped>
    </testcase>
    <testcase classname="scenarios" name="hedge-slow-winner" time="0.0">
      <skipped message="skipped: excluded by --only">skipped: excluded by --only</skipped>
    </testcase>
    <testcase classname="scenarios" name="hedge-failing-tiers" time="0.0">
      <skipped message="skipped: excluded by --only">skipped: excluded by --only</skipped>
    </testcase>
    <testcase classname="scenarios" name="hedge-all-fail" time="0.0">
      <skipped message="skipped: excluded by --only">skipped: excluded by --only</skipped>
    </testcase>
    <testcase classname="scenarios" name="half-close-without-end" time="0.0">
      <skipped message="skipped: excluded by --only">skipped: excluded by --only</skipped>
    </testcase>
    <testcase classname="scenarios" name="cancel-at-each-stage" time="0.0">
      <skipped message="skipped: excluded by --only">skipped: excluded by --only</skipped>
    </testcase>
    <testcase classname="scenarios" name="dropped-connection" time="0.0">
      <skipped message="skipped: excluded by --only">skipped: excluded by --only</skipped>
    </testcase>
    <testcase classname="scenarios" name="replay-on-new-stream" time="0.0">
      <skipped message="skipped: excluded by --only">skipped: excluded by --only</skipped>
    </testcase>
    <testcase classname="scenarios" name="reused-session-id" time="0.0">
      <skipped message="skipped: excluded by --only">skipped: excluded by --only</skipped>
    </testcase>
    <testcase classname="scenarios" name="two-streams-at-once" time="0.0">
      <skipped message="skipped: excluded by --only">skipped: excluded by --only</skipped>
    </testcase>
    <testcase classname="scenarios" name="two-pairs-at-once" time="0.0">
      <skipped message="skipped: excluded by --only">skipped: excluded by --only</skipped>
    </testcase>
    <testcase classname="scenarios" name="stream-limit" time="0.0">
      <skipped message="skipped: excluded by --only">skipped: excluded by --only</skipped>
    </testcase>
    <testcase classname="scenarios" name="live-view" time="0.0">
      <skipped message="skipped: excluded by --only">skipped: excluded by --only</skipped>
    </testcase>
    <testcase classname="scenarios" name="live-speech-after-commit" time="0.0">
      <skipped message="skipped: excluded by --only">skipped: excluded by --only</skipped>
    </testcase>
    <testcase classname="scenarios" name="audio-chunk-before-config" time="0.0">
      <skipped message="skipped: excluded by --only">skipped: excluded by --only</skipped>
    </testcase>
    <testcase classname="scenarios" name="legacy-audio-before-config" time="0.0">
      <skipped message="skipped: excluded by --only">skipped: excluded by --only</skipped>
    </testcase>
    <testcase classname="scenarios" name="config-comes-second" time="0.0">
      <skipped message="skipped: excluded by --only">skipped: excluded by --only</skipped>
    </testcase>
    <testcase classname="scenarios" name="config-then-end" time="0.0">
      <skipped message="skipped: excluded by --only">skipped: excluded by --only</skipped>
    </testcase>
    <testcase classname="scenarios" name="control-before-config" time="0.0">
      <skipped message="skipped: excluded by --only">skipped: excluded by --only</skipped>
    </testcase>
    <testcase classname="scenarios" name="second-config" time="0.0">
      <skipped message="skipped: excluded by --only">skipped: excluded by --only</skipped>
    </testcase>
    <testcase classname="scenarios" name="profile-update" time="0.0">
      <skipped message="skipped: excluded by --only">skipped: excluded by --only</skipped>
    </testcase>
    <testcase classname="scenarios" name="profile-restart" time="0.0">
      <skipped message="skipped: excluded by --only">skipped: excluded by --only</skipped>
    </testcase>
    <testcase classname="scenarios" name="pts-from-zero" time="0.0">
      <skipped message="skipped: excluded by --only">skipped: excluded by --only</skipped>
    </testcase>
    <testcase classname="scenarios" name="pts-past-32-bits" time="0.0">
      <skipped message="skipped: excluded by --only">skipped: excluded by --only</skipped>
    </testcase>
    <testcase classname="scenarios" name="pts-epoch" time="0.0">
      <skipped message="skipped: excluded by --only">skipped: excluded by --only</skipped>
    </testcase>
    <testcase classname="scenarios" name="pts-gaps" time="7.23">
      <failure message="fail: pts.follows-client-clock, pts.no-reach-back, pts.overlaps-speech">fail: pts.follows-client-clock, pts.no-reach-back, pts.overlaps-speech</failure>
    </testcase>
    <testcase classname="scenarios" name="pts-through-pauses" time="0.0">
      <skipped message="skipped: excluded by --only">skipped: excluded by --only</skipped>
    </testcase>
    <testcase classname="scenarios" name="long-then-short" time="0.0">
      <skipped message="skipped: excluded by --only">skipped: excluded by --only</skipped>
    </testcase>
    <testcase classname="scenarios" name="pts-during-later-speech" time="0.0">
      <skipped message="skipped: excluded by --only">skipped: excluded by --only</skipped>
    </testcase>
    <testcase classname="scenarios" name="shutdown" time="0.0">
      <skipped message="skipped: excluded by --only">skipped: excluded by --only</skipped>
    </testcase>
    <testcase classname="scenarios" name="long-utterance" time="0.0">
      <skipped message="skipped: excluded by --only">skipped: excluded by --only</skipped>
    </testcase>
    <testcase classname="scenarios" name="questions" time="0.0">
      <skipped message="skipped: excluded by --only">skipped: excluded by --only</skipped>
    </testcase>
    <testcase classname="scenarios" name="end-at-last-word" time="0.0">
      <skipped message="skipped: excluded by --only">skipped: excluded by --only</skipped>
    </testcase>
  </testsuite>
</testsuites>
