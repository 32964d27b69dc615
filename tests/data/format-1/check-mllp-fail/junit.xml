<?xml version='1.0' encoding='utf-8'?>
<testsuites>
  <testsuite name="hibiki-harness check" time="14.71" timestamp="2027-01-08T16:36:35+00:00" tests="66" failures="3" errors="0" skipped="46">
    <properties>
      <property name="target" value="bundled 127.0.0.1:44213, schema from the bundled proto, engine simulated" />
    </properties>
    <testcase classname="run" name="verdict" time="0">
      <failure message="fail, part of the quick suite; quota, nodes unverified; simulated engine">fail, part of the quick suite; quota, nodes unverified; simulated engine
Some faults show only after minutes. This run does not clear the server of them.
The engine is simulated: no model ran, so this says nothing about real recognition.</failure>
    </testcase>
    <testcase classname="rules.schema" name="schema.documented-types" time="0" />
    <testcase classname="rules.schema" name="schema.sources-agree" time="0" />
    <testcase classname="rules.schema" name="schema.replies-parse" time="0" />
    <testcase classname="rules.auth" name="auth.expiry-date" time="0" />
    <testcase classname="rules.auth" name="auth.bad-login-gets-no-token" time="0">
      <skipped message="skipped: left out by --only">skipped: left out by --only</skipped>
    </testcase>
    <testcase classname="rules.auth" name="auth.bad-login-gets-err" time="0">
      <skipped message="skipped: left out by --only">skipped: left out by --only</skipped>
    </testcase>
    <testcase classname="rules.auth" name="auth.valid-token-accepted" time="0" />
    <testcase classname="rules.auth" name="auth.token-required" time="0">
      <skipped message="skipped: left out by --only">skipped: left out by --only</skipped>
    </testcase>
    <testcase classname="rules.auth" name="auth.expired-token-refused" time="0">
      <skipped message="skipped: left out by --only">skipped: left out by --only</skipped>
    </testcase>
    <testcase classname="rules.systems" name="systems.coherent" time="0" />
    <testcase classname="rules.systems" name="systems.language-codes" time="0" />
    <testcase classname="rules.systems" name="systems.decoders-follow-use" time="0">
      <skipped message="skipped: left out by --only">skipped: left out by --only</skipped>
    </testcase>
    <testcase classname="rules.systems" name="systems.none-available" time="0">
      <skipped message="skipped: left out by --only">skipped: left out by --only</skipped>
    </testcase>
    <testcase classname="rules.transcribe" name="transcribe.speech-gets-text" time="0" />
    <testcase classname="rules.transcribe" name="transcribe.any-packet-size" time="0" />
    <testcase classname="rules.transcribe" name="transcribe.unknown-system" time="0">
      <skipped message="skipped: left out by --only">skipped: left out by --only</skipped>
    </testcase>
    <testcase classname="rules.transcribe" name="transcribe.wrong-format" time="0">
      <skipped message="skipped: left out by --only">skipped: left out by --only</skipped>
    </testcase>
    <testcase classname="rules.transcribe" name="transcribe.error-has-details" time="0">
      <skipped message="skipped: left out by --only">skipped: left out by --only</skipped>
    </testcase>
    <testcase classname="rules.transcribe" name="transcribe.ongoing-text" time="0" />
    <testcase classname="rules.transcribe" name="transcribe.half-close-ends" time="0" />
    <testcase classname="rules.transcribe" name="transcribe.segments-end" time="0" />
    <testcase classname="rules.transcribe" name="transcribe.empty-packet-ends-segment" time="0">
      <skipped message="skipped: left out by --only">skipped: left out by --only</skipped>
    </testcase>
    <testcase classname="rules.tokens" name="tokens.returned-unmodified" time="0">
      <failure message="fail: An injected token comes back unmodified, in either text field.">fail: An injected token comes back unmodified, in either text field.

expected  '&lt;start&gt;' in the text
observed  no response holds it
where     stored-transcribe, stream main at 0.000 s
          0.000 s  opened /MLLPStreaming/Transcribe
          0.000 s  noted transcribe as the main account, valid credential
          0.000 s  sent system_id 1
          0.000 s  sent the token '&lt;start&gt;'
trace     traces/stored-transcribe/main.jsonl
rerun     hibiki-harness check bundled --protocol mllp --scenarios inputs/scenarios-mllp.yaml --fault mllp-token-escaped --only stored-transcribe

expected  '&lt;mid&gt;' in the text
observed  no response holds it
where     stored-transcribe, stream main at 0.500 s
          0.000 s  noted speech at 0-1670 ms: 'The children play in the garden.'
          0.005 s  received hyp_novar '&amp;lt;start&amp;gt;' hyp_var ''
          0.201 s  sent 6400 bytes of audio, up to 200 ms
          0.203 s  received hyp_novar '' hyp_var 'The'
          0.204 s  received hyp_novar '' hyp_var 'The children'
          0.501 s  sent 9600 bytes of audio, up to 500 ms
          0.501 s  sent the token '&lt;mid&gt;'
trace     traces/stored-transcribe/main.jsonl
rerun     hibiki-harness check bundled --protocol mllp --scenarios inputs/scenarios-mllp.yaml --fault mllp-token-escaped --only stored-transcribe</failure>
    </testcase>
    <testcase classname="rules.tokens" name="tokens.once" time="0">
      <skipped message="skipped: left out by --only">skipped: left out by --only</skipped>
    </testcase>
    <testcase classname="rules.tokens" name="tokens.in-order" time="0">
      <skipped message="skipped: left out by --only">skipped: left out by --only</skipped>
    </testcase>
    <testcase classname="rules.tokens" name="tokens.in-place" time="0">
      <skipped message="skipped: left out by --only">skipped: left out by --only</skipped>
    </testcase>
    <testcase classname="rules.quota" name="quota.runs-out" time="0">
      <skipped message="skipped: left out by --only">skipped: left out by --only</skipped>
    </testcase>
    <testcase classname="rules.quota" name="quota.none-left" time="0">
      <skipped message="skipped: left out by --only">skipped: left out by --only</skipped>
    </testcase>
    <testcase classname="rules.quota" name="quota.simultaneous" time="0">
      <skipped message="skipped: left out by --only">skipped: left out by --only</skipped>
    </testcase>
    <testcase classname="rules.quota" name="quota.daily" time="0">
      <skipped message="skipped: left out by --only">skipped: left out by --only</skipped>
    </testcase>
    <testcase classname="rules.nodes" name="nodes.added-is-listed" time="0">
      <skipped message="skipped: left out by --only">skipped: left out by --only</skipped>
    </testcase>
    <testcase classname="rules.nodes" name="nodes.removed-is-gone" time="0">
      <skipped message="skipped: left out by --only">skipped: left out by --only</skipped>
    </testcase>
    <testcase classname="rules.nodes" name="nodes.unknown-gets-err" time="0">
      <skipped message="skipped: left out by --only">skipped: left out by --only</skipped>
    </testcase>
    <testcase classname="rules.nodes" name="nodes.admin-only" time="0">
      <skipped message="skipped: left out by --only">skipped: left out by --only</skipped>
    </testcase>
    <testcase classname="rules.speech" name="speech.words-match" time="0" />
    <testcase classname="rules.speech" name="speech.consolidated-once" time="0" />
    <testcase classname="rules.speech" name="speech.token-among-words" time="0">
      <skipped message="skipped: left out by --only">skipped: left out by --only</skipped>
    </testcase>
    <testcase classname="rules.speech" name="speech.no-foreign-words" time="0" />
    <testcase classname="rules.speech" name="speech.error-rate" time="0">
      <skipped message="skipped: left out by --only">skipped: left out by --only</skipped>
    </testcase>
    <testcase classname="scenarios" name="schema-check" time="0.0" />
    <testcase classname="scenarios" name="control-stream" time="1.49" />
    <testcase classname="scenarios" name="bad-logins" time="0.0">
      <skipped message="skipped: left out by --only">skipped: left out by --only</skipped>
    </testcase>
    <testcase classname="scenarios" name="no-valid-token" time="0.0">
      <skipped message="skipped: left out by --only">skipped: left out by --only</skipped>
    </testcase>
    <testcase classname="scenarios" name="no-valid-token-for-nodes" time="0.0">
      <skipped message="skipped: left out by --only">skipped: left out by --only</skipped>
    </testcase>
    <testcase classname="scenarios" name="expired-token" time="0.0">
      <skipped message="skipped: left out by --only">skipped: left out by --only</skipped>
    </testcase>
    <testcase classname="scenarios" name="token-used-again" time="0.0">
      <skipped message="skipped: left out by --only">skipped: left out by --only</skipped>
    </testcase>
    <testcase classname="scenarios" name="add-and-remove-node" time="0.0">
      <skipped message="skipped: left out by --only">skipped: left out by --only</skipped>
    </testcase>
    <testcase classname="scenarios" name="nodes-without-admin" time="0.0">
      <skipped message="skipped: left out by --only">skipped: left out by --only</skipped>
    </testcase>
    <testcase classname="scenarios" name="quota-runs-out" time="0.0">
      <skipped message="skipped: left out by --only">skipped: left out by --only</skipped>
    </testcase>
    <testcase classname="scenarios" name="too-many-at-once" time="0.0">
      <skipped message="skipped: left out by --only">skipped: left out by --only</skipped>
    </testcase>
    <testcase classname="scenarios" name="too-many-today" time="0.0">
      <skipped message="skipped: left out by --only">skipped: left out by --only</skipped>
    </testcase>
    <testcase classname="scenarios" name="decoders-follow-use" time="0.0">
      <skipped message="skipped: left out by --only">skipped: left out by --only</skipped>
    </testcase>
    <testcase classname="scenarios" name="every-decoder-taken" time="0.0">
      <skipped message="skipped: left out by --only">skipped: left out by --only</skipped>
    </testcase>
    <testcase classname="scenarios" name="tokens-around-speech" time="0.0">
      <skipped message="skipped: left out by --only">skipped: left out by --only</skipped>
    </testcase>
    <testcase classname="scenarios" name="tokens-among-words" time="0.0">
      <skipped message="skipped: left out by --only">skipped: left out by --only</skipped>
    </testcase>
    <testcase classname="scenarios" name="utterances" time="0.0">
      <skipped message="skipped: left out by --only">skipped: left out by --only</skipped>
    </testcase>
    <testcase classname="scenarios" name="packet-sizes" time="0.0">
      <skipped message="skipped: left out by --only">skipped: left out by --only</skipped>
    </testcase>
    <testcase classname="scenarios" name="unknown-system" time="0.0">
      <skipped message="skipped: left out by --only">skipped: left out by --only</skipped>
    </testcase>
    <testcase classname="scenarios" name="wrong-format" time="0.0">
      <skipped message="skipped: left out by --only">skipped: left out by --only</skipped>
    </testcase>
    <testcase classname="scenarios" name="empty-packet" time="0.0">
      <skipped message="skipped: left out by --only">skipped: left out by --only</skipped>
    </testcase>
    <testcase classname="scenarios" name="half-close" time="0.0">
      <skipped message="skipped: left out by --only">skipped: left out by --only</skipped>
    </testcase>
    <testcase classname="scenarios" name="cancel-beside-a-bystander" time="0.0">
      <skipped message="skipped: left out by --only">skipped: left out by --only</skipped>
    </testcase>
    <testcase classname="scenarios" name="long-stream" time="0.0">
      <skipped message="skipped: left out by --only">skipped: left out by --only</skipped>
    </testcase>
    <testcase classname="scenarios" name="stored-transcribe" time="12.03">
      <failure message="fail: tokens.returned-unmodified">fail: tokens.returned-unmodified</failure>
    </testcase>
    <testcase classname="scenarios" name="stored-calls" time="0.0">
      <skipped message="skipped: left out by --only">skipped: left out by --only</skipped>
    </testcase>
  </testsuite>
</testsuites>
