title: MLLP-TTP
about: >
  The specification is the protocol description of the MLLP-TTP gRPC Streaming API. It gives no
  field numbers and no time limits, and does not define how a stream ends.
sections:
  Service:
    - says: The service MLLPStreaming has six RPCs, with the specified messages and field types.
      rules: [schema]
    - says: Credentials come from a TTP account, whose page shows the usage of the service.
      unobservable: The account page is outside the API.
    - says: A client logs in, lists the systems, and then transcribes.
      client: Every run starts with these three calls.
  Authentication:
    - says: GetAuthToken takes a user and a secret key, and returns a valid token.
      rules: [auth.valid-token-accepted, auth.bad-login-gets-no-token]
    - says: Its response has the code OK, or ERR after an error.
      rules: [auth.bad-login-gets-err]
      allows: Invalid credentials may get a gRPC error status instead.
    - says: expiry_date is a UNIX timestamp.
      rules: [auth.expiry-date, auth.expired-token-refused]
    - says: The token is sent in the header x-mllp-auth-token.
      client: The harness sends that header, and renews the token after half of its lifetime.
    - says: Without a valid token, every other RPC ends with PERMISSION_DENIED.
      rules: [auth.token-required]
  Systems:
    - says: GetTranscribeSystemsInfo sends one message for each available system, with its id.
      rules: [systems.coherent]
    - says: A system has a tag and a list of languages, each with an ISO 639-1 code and a name.
      rules: [systems.language-codes]
      allows: Tags and names are free text.
    - says: num_decoders counts a system's decoders, and num_decoders_available those not in use.
      rules: [systems.coherent, systems.decoders-follow-use]
  Transcribe requests:
    - says: The first message contains only a listed system_id, and no later message contains one.
      rules: [transcribe.wrong-format]
      client: The harness violates this only if the target file sets `ours = true`.
    - says: Later messages contain continuous audio, mono at 16 kHz in signed 16-bit little-endian.
      rules: [transcribe.speech-gets-text]
      client: The harness converts its audio to that format, and sends silence while it waits.
    - says: The size of a packet may vary.
      rules: [transcribe.any-packet-size]
    - says: An injected token is returned unmodified.
      rules: [tokens.returned-unmodified, tokens.once]
      allows: It may be returned in hyp_novar or in hyp_var.
    - says: The token stays aligned in time with the audio.
      rules: [tokens.in-order, tokens.in-place, speech.token-among-words]
  Transcribe responses:
    - says: The responses contain the transcription of the incoming audio.
      rules: [speech.words-match, speech.no-foreign-words, speech.error-rate]
    - says: hyp_var is the provisional text of the current segment, and grows as audio arrives.
      rules: [transcribe.ongoing-text]
    - says: All of hyp_var may change with later audio.
      allows: No rule compares one hyp_var with the next.
    - says: hyp_novar is the final text of a past segment, which is sent once and never changed.
      rules: [speech.consolidated-once, tokens.once]
    - says: The system decides when to consolidate.
      allows: Segments may end anywhere, and text pending at a half-close may be dropped.
    - says: eos is set when the system detects the end of a segment.
      rules: [transcribe.segments-end]
      allows: A system may never detect one.
    - says: A status code above 0 has details.
      rules: [transcribe.error-has-details]
    - says: ERR_NO_RECO_AVAILABLE means that the system has no free decoder.
      rules: [systems.none-available, systems.limit-is-stable]
    - says: ERR_UNKNOWN_SYSTEM means that the system_id is unknown.
      rules: [transcribe.unknown-system]
    - says: ERR_RECO means that the recogniser failed unexpectedly.
      rules: [transcribe.speech-gets-text]
      unobservable: A client cannot trigger it. On a valid stream it is a violation.
    - says: ERR_WRONG_FORMAT means that the audio is not in the required format.
      rules: [transcribe.wrong-format]
      unobservable: Raw samples do not declare their sample rate, channel count or byte order.
  Quotas:
    - says: Transcribe may end with RESOURCE_EXHAUSTED if the quota runs out before or during it.
      rules: [quota.none-left, quota.runs-out]
    - says: It may end with the same status at the user's limit of simultaneous streams.
      rules: [quota.simultaneous]
    - says: It may end with the same status at the user's daily limit of streams.
      rules: [quota.daily]
  Nodes:
    - says: AddASRNode, ListASRNodes and RemoveASRNode are for admins.
      rules: [nodes.admin-only]
    - says: AddASRNode adds the ASR server at a host and port, and ListASRNodes lists them.
      rules: [nodes.added-is-listed]
    - says: RemoveASRNode removes an ASR server.
      rules: [nodes.removed-is-gone]
    - says: AddASRNode and RemoveASRNode return OK or ERR, with details.
      rules: [nodes.unknown-gets-err]
