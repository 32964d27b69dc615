title: TranslateStream
about: >
  The specification is hibiki-translate's gRPC Integration Guide. The copy that the rules are based
  on lacks its tables (addresses, RPCs, the fields of StreamConfig and TranslatedSentence, status
  values, live fields and error codes), so no must-rule depends on them.
sections:
  Endpoint and service:
    - says: The server listens on port 50053, at an address that depends on how it is deployed.
      unobservable: The port may be remapped. A target address without a port defaults to 50053.
    - says: gRPC has no authentication and no TLS; access is restricted at the network level.
      unobservable: >
        A client inside the network cannot test who else has access. The harness connects without
        TLS or credentials, unless a target file configures them.
    - says: The service has three RPCs, of which TranslateStream is bidirectional streaming.
      rules: [schema.sources-agree]
      unobservable: >
        The text does not name the other two. A target without TranslateStream is a setup error,
        and gets no verdict.
    - says: >
        AudioChunk, StreamControl, TranslateStreamResponse, PartialTranscript, LiveTranscriptUpdate
        and TranscriptLine have the specified field numbers and types.
      rules: [schema.fixed-fields]
  Order of messages:
    - says: Config is sent first. Audio before it closes the call with FAILED_PRECONDITION.
      rules: [ordering.audio-before-config]
    - says: Any number of audio messages may follow config, including none.
      rules: [ordering.no-audio-closes-ok, audio.paced-chunks]
    - says: Controls are optional, and request a flush or the end of the stream.
      rules: [end.empty-control, end.with-flush]
  StreamConfig:
    - says: src_lang and tgt_lang select the languages of the stream.
      rules: [speech.target-language]
    - says: session_id may be empty.
      rules: [config.empty-session-id]
    - says: A UUID as session_id makes a stream easier to find in the server's logs.
      client: The harness sends one, and prints it with each failure.
    - says: enable_diarization works on the WLK engine, and the Transcribe engine ignores it.
      rules: [config.diarization]
      allows: A client cannot identify the engine, so one speaker_id for all speakers passes.
    - says: whisper_model applies only to the WLK engine.
      rules: [config.known-model]
      unobservable: No response identifies the model.
    - says: Tuning is not in the config, but in a profile that the server looks up by language pair.
      unobservable: No response identifies the thresholds or prompts that were used.
    - says: >
        POST /translate/update-profile changes a pair's profile for streams opened afterwards, and
        the change is stored in DynamoDB.
      rules: [profile]
      unobservable: >
        The request body is not specified, so only the reference server's format can be evaluated.
        A client cannot observe where a profile is stored.
  Audio:
    - says: Audio is mono, 16 kHz, little-endian float32 in [-1, 1]. Other formats give wrong text.
      client: The harness converts all audio to that format, except in tests of invalid audio.
    - says: Chunks of 100 ms are recommended. Other sizes add overhead or latency.
      rules: [audio.paced-chunks, audio.odd-chunks]
    - says: Audio should be sent at about real-time speed.
      client: The harness sends each chunk when its last sample would have been captured.
    - says: The deprecated `audio` field still works.
      rules: [audio.legacy-field]
    - says: New clients should use audio_chunk, and set its PTS.
      client: The harness does, except in the scenarios for the deprecated field and for zero PTS.
  PTS:
    - says: pts_start_ms is the time of a chunk's first sample, and pts_end_ms that of its last.
      rules: [audio.last-sample-pts]
    - says: PTS are in milliseconds, on any monotonic clock of the client, not of the server.
      rules: [pts.follows-client-clock]
    - says: A sentence returns those times, so that a consumer can align it with the source.
      rules:
        - pts.start-not-after-end
        - pts.follows-client-clock
        - pts.overlaps-speech
        - pts.no-reach-back
        - pts.edges-near-speech
        - pts.end-follows-speech
    - says: Both PTS may be 0, in which case sentences have no usable timing.
      rules: [audio.zero-pts]
  Flush and end:
    - says: A flush makes the server empty its buffer and send whatever translation is pending.
      rules: [flush.brings-sentence, flush.without-pause, flush.is-quicker]
    - says: A flush ends an utterance, not the session.
      rules: [flush.stream-stays-open]
    - says: A session lasts until the client sends end, however much audio it carries.
      rules: [lifecycle.no-size-limit]
    - says: After end, the server accepts no more audio.
      rules: [end.ignores-later-audio]
    - says: After end, the server sends its last translations.
      rules: [end.emits-pending, speech.end-keeps-last-words]
    - says: The server then closes the response stream normally.
      rules: [end.closes-ok, end.needs-no-half-close]
    - says: A client that closes without end may lose the last translation.
      allows: That translation may be lost or delivered.
  Responses:
    - says: Each response contains a sentence, a partial or a live update.
      rules: [schema.replies-parse]
    - says: A TranslatedSentence carries the translation of speech that the server has committed.
      rules:
        - audio.speech-gets-sentence
        - audio.translation-not-empty
        - speech.words-match
        - speech.translation-matches
    - says: It is sent once for each committed sentence.
      rules: [flush.no-repeat]
    - says: With skip_post_stitcher in the profile, it is sent for each chunk of text instead.
      allows: Sentences may end anywhere, with several for one utterance or one for several.
    - says: Partials preview a translation in progress. Some engines rarely send them.
      allows: No rule requires a partial, or evaluates its language or length.
    - says: Partials are not final, and a client should not depend on them.
      client: The harness never counts a partial as a sentence.
  The translator chain:
    - says: Tier 1 starts immediately, tier 2 after hedge_delay_s, and tier 3 after twice that.
      rules: [hedge.not-early, hedge.not-late, hedge.keeps-running]
    - says: The first non-empty result is used, and the other tiers are cancelled.
      rules:
        - hedge.first-wins
        - hedge.does-not-wait-for-losers
        - hedge.failure-does-not-win
        - hedge.none-after-winner
        - hedge.no-loser-text
        - hedge.losers-dropped
    - says: translation_status names the tier whose result was used.
      rules: [hedge.status-tells-winner]
    - says: By default the tiers are Sonnet, Nova and AWS Translate.
      allows: These are defaults, and a tier may use any model.
  Live updates:
    - says: The WLK engine sends an update periodically, about five times per second.
      rules: [live.rate]
      allows: A server on another engine may send none.
    - says: An update is a complete snapshot, with committed rows and then one uncommitted row.
      rules: [live.text-only-grows, live.rows-agree, live.plausible-size]
    - says: A row has a start and an end.
      rules: [live.valid-times]
      allows: Their unit and origin are not specified, and either may be unset.
    - says: The uncommitted text only grows, until a commit removes a prefix of it.
      rules: [live.text-only-grows, live.commit-drains-row, live.commit-leaves-flight]
    - says: A client that needs only committed translations may ignore live updates.
      rules: [audio.speech-gets-sentence]
  Errors, reconnecting and cancelling:
    - says: Errors arrive as gRPC statuses.
      rules: [ordering.refusal-has-message, audio.bad-audio-does-not-hang]
    - says: A call that opens with a valid config is served.
      rules: [lifecycle.no-spurious-unavailable, lifecycle.limit-is-stable]
      allows: A server at its stream limit may reject a call, also with UNAVAILABLE.
    - says: No state is kept from one stream to the next, and a session cannot be resumed.
      rules:
        - lifecycle.streams-are-isolated
        - lifecycle.reused-session
        - speech.no-foreign-words
    - says: After a disconnect, the client reconnects and starts a new stream.
      rules: [lifecycle.new-stream-works]
    - says: To lose no audio, buffer the last 1-2 s and send it again after UNAVAILABLE.
      client: The harness sends such a burst, and such a replay, to test that they are accepted.
    - says: Audio that is sent again with the same PTS is not recognised as a duplicate.
      rules: [lifecycle.replay-is-translated]
    - says: When the client half-closes, the server stops sending.
      rules: [lifecycle.half-close-ends]
    - says: Closing the channel aborts the call immediately, which the server sees as CANCELLED.
      rules: [lifecycle.bystander-goes-on, lifecycle.slots-are-freed]
      unobservable: A disconnected client cannot see that status, only the effect on other streams.
  Examples and references:
    - says: A sample client, its commands, stub generation and the TTS service are described.
      unobservable: >
        These place no requirement on the server. Like the sample client, the harness reads its
        target from HIBIKI_TRANSLATE_GRPC.
