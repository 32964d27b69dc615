# Model-labelled, from the code and the contract. The key is the mutant's id.
handler._read_config.733142:
  label: legal
  diff: |-
    - f"the first message must be a config, not {payload or 'an empty one'}",
    + None,
  reason: The status still has a message, with other wording.
handler._read_config.e736dd:
  label: legal
  diff: |-
    - f"the first message must be a config, not {payload or 'an empty one'}",
    + f"the first message must be a config, not {payload or 'AN EMPTY ONE'}",
  reason: Only the wording of a status message changes.
handler.translate_stream.2430f0:
  label: legal
  diff: |-
    - model = config.whisper_model if config.whisper_model in components.recogniser.models else ""
    + model = config.whisper_model if config.whisper_model not in components.recogniser.models else ""
  reason: The choice of whisper_model may be ignored.
handler.translate_stream.2e9da5:
  label: legal
  diff: |-
    - options = SessionOptions(source, config.enable_diarization, model)
    + options = SessionOptions(source, None, model)
  reason: Diarization or the speaker's gender is ignored.
handler.translate_stream.683908:
  label: legal
  diff: |-
    - options = SessionOptions(source, config.enable_diarization, model)
    + options = SessionOptions(source, model)
  reason: Diarization or the speaker's gender is ignored.
handler.translate_stream.8a4de5:
  label: legal
  diff: |-
    - components.idle_timeout_s,
    + None,
  reason: Only the idle timeout changes, which the contract does not require.
handler.translate_stream.be55e5:
  label: legal
  diff: |-
    - await context.send_initial_metadata(((ENGINE_HEADER, components.engine),))
    + pass
  reason: The response header that names the engine is not in the contract.
hedge.__init__.9f2fd6:
  label: equivalent
  diff: |-
    - self._tiers = list(zip(STATUSES, tiers, strict=False))
    + self._tiers = list(zip(STATUSES, tiers, ))
  reason: strict=False is the default.
hedge._call_tier.14fa25:
  label: legal
  diff: |-
    - translation = await tier.translate(request, on_partial)
    + translation = await tier.translate(request, None)
  reason: The AWS tiers, which check uses, only lose their partials. The simulated and local tiers would fail.
hedge._call_tier.5393ea:
  label: equivalent
  diff: |-
    - outcome = "error"
    + outcome = "XXerrorXX"
  reason: Only a log line or a metric label changes.
hedge.translate.629d4d:
  label: warning
  diff: |-
    - task.cancel()
    + pass
  reason: Losers are not cancelled, so hedge.losers-dropped warns.
hedge.translate.757edb:
  label: equivalent
  diff: |-
    - running[asyncio.create_task(_call_tier(status, tier, request, on_partial))] = status
    + running[asyncio.create_task(_call_tier(None, tier, request, on_partial))] = status
  reason: Only a log line or a metric label changes.
live.__init__.18f47f:
  label: equivalent
  diff: |-
    - self.unconfirmed = 0  # samples after the recogniser's watermark
    + self.unconfirmed = 1  # samples after the recogniser's watermark
  reason: The initial value is overwritten before it is read.
live.__init__.41d6bb:
  label: equivalent
  diff: |-
    - self.unconfirmed = 0  # samples after the recogniser's watermark
    + self.unconfirmed = None  # samples after the recogniser's watermark
  reason: The initial value is overwritten before it is read.
live.__init__.58bd13:
  label: legal
  diff: |-
    - self.hypothesis = ""
    + self.hypothesis = "XXXX"
  reason: The contract leaves this field of a live update free.
live.__init__.615a9a:
  label: equivalent
  diff: |-
    - self.backlog = 0  # samples not yet processed by the recogniser
    + self.backlog = 1  # samples not yet processed by the recogniser
  reason: The initial value is overwritten before it is read.
live._build_row.361bdf:
  label: warning
  diff: |-
    - "start": first.start / SAMPLE_RATE,
    + "start": first.start * SAMPLE_RATE,
  reason: Row times are not in seconds, so live.valid-times warns.
live.build_snapshot.06f100:
  label: legal
  diff: |-
    - live.status = "active_transcription" if has_speech else "no_audio_detected"
    + live.status = "active_transcription" if has_speech else "XXno_audio_detectedXX"
  reason: The contract leaves this field of a live update free.
live.build_snapshot.0b1a19:
  label: legal
  diff: |-
    - live.status = "active_transcription" if has_speech else "no_audio_detected"
    + live.status = "active_transcription" if has_speech else "NO_AUDIO_DETECTED"
  reason: The contract leaves this field of a live update free.
live.build_snapshot.49cd86:
  label: legal
  diff: |-
    - live.speculative = bool(self.hypothesis or partial_translation)
    + live.speculative = bool(self.hypothesis and partial_translation)
  reason: The contract leaves this field of a live update free.
live.build_snapshot.a5bcc4:
  label: legal
  diff: |-
    - has_speech = self.uncommitted or self.hypothesis
    + has_speech = None
  reason: The contract leaves this field of a live update free.
live.build_snapshot.f5113e:
  label: legal
  diff: |-
    - live.lines.add(**_build_row(self.uncommitted, ""))
    + pass
  reason: A live update need not have a trailing row.
live.module.336e8d:
  label: legal
  diff: |-
    - MAX_ROWS = 20  # older rows are dropped, which bounds the size of a snapshot
    + MAX_ROWS = None  # older rows are dropped, which bounds the size of a snapshot
  reason: Old rows may be kept or dropped.
pts.add.1b9782:
  label: legal
  diff: |-
    - end_ms = min(start_ms + samples // SAMPLES_PER_MS, _INT64_MAX)
    + end_ms = None
  reason: Reached only if pts_end_ms is below pts_start_ms, which a legal client does not send.
pts.add.ec8438:
  label: legal
  diff: |-
    - end_ms = min(start_ms + samples // SAMPLES_PER_MS, _INT64_MAX)
    + end_ms = min(None, _INT64_MAX)
  reason: Reached only if pts_end_ms is below pts_start_ms, which a legal client does not send.
pts.add.f0b426:
  label: legal
  diff: |-
    - if self._runs and 0 <= start_ms - self._runs[-1].compute_pts(first) <= 1:
    + if self._runs and 0 <= start_ms - self._runs[-1].compute_pts(first) <= 2:
  reason: The change is at most one sample, one tick or 2 ms of PTS.
pts.module.5660df:
  label: legal
  diff: |-
    - _INT64_MAX = 2**63 - 1
    + _INT64_MAX = None
  reason: Reached only if pts_end_ms is below pts_start_ms, which a legal client does not send.
pts.module.8b4e82:
  label: legal
  diff: |-
    - _INT64_MAX = 2**63 - 1
    + _INT64_MAX = 2**63 + 1
  reason: Reached only if pts_end_ms is below pts_start_ms, which a legal client does not send.
response_queue.__init__.c5706a:
  label: equivalent
  diff: |-
    - self._error: Exception | None = None
    + self._error: Exception | None = ""
  reason: The initial value is overwritten before it is read.
response_queue._commit.3f4964:
  label: legal
  diff: |-
    - speaker_id=first.speaker,
    + speaker_id=None,
  reason: Diarization or the speaker's gender is ignored.
response_queue._commit.935b35:
  label: legal
  diff: |-
    - detected_language=first.language,
    + detected_language=None,
  reason: The contract requires this field of a sentence to exist, and not to be set.
response_queue._commit.967a52:
  label: legal
  diff: |-
    - self._view.commit(sentence.words, result.translation.text)
    + self._view.commit(sentence.words, None)
  reason: The contract leaves this field of a live update free.
response_queue._commit.a2a5ed:
  label: legal
  diff: '- emotion_instruction=result.translation.emotion_instruction,'
  reason: The contract requires this field of a sentence to exist, and not to be set.
response_queue._on_partial.e78fa8:
  label: legal
  diff: |-
    - if text and text != sentence.partial_text:
    + if text and text == sentence.partial_text:
  reason: Partials are optional, and their text is free.
response_queue.add_sentence.ba9231:
  label: equivalent
  diff: |-
    - sentence.task = asyncio.create_task(translation, context=self._context.copy())
    + sentence.task = asyncio.create_task(translation, )
  reason: Only a log line or a metric label changes.
response_queue.add_sentence.be832b:
  label: equivalent
  diff: |-
    - sentence.task = asyncio.create_task(translation, context=self._context.copy())
    + sentence.task = asyncio.create_task(translation, context=None)
  reason: Only a log line or a metric label changes.
response_queue.add_sentence.c87c7e:
  label: legal
  diff: |-
    - sentence.task.add_done_callback(lambda _: self._changed.set())
    + sentence.task.add_done_callback(None)
  reason: A sentence is sent up to one tick later.
response_queue.close.7c9c19:
  label: legal
  diff: |-
    - self._sentences.pop().task.cancel()
    + pass
  reason: Work or a timer outlives its closed call, which sends nothing more.
response_queue.iter_responses.1365d1:
  label: legal
  diff: |-
    - yield self._view.build_snapshot(first.partial_text if first else "")
    + yield self._view.build_snapshot(first.partial_text if first else "XXXX")
  reason: The contract leaves this field of a live update free.
response_queue.iter_responses.3041ab:
  label: legal
  diff: |-
    - yield self._view.build_snapshot(first.partial_text if first else "")
    + yield self._view.build_snapshot(first.partial_text if (first) and False else "")
  reason: The contract leaves this field of a live update free.
response_queue.iter_responses.f0d5fc:
  label: warning
  diff: |-
    - elif self._live_due or (self._live_stale and self._finishing and not first):
    + elif self._live_due and (self._live_stale and self._finishing and not first):
  reason: Almost no live updates are sent, so live.rate warns.
response_queue.module.240fcd:
  label: legal
  diff: |-
    - partial_text: str = ""
    + partial_text: str = "XXXX"
  reason: The contract leaves this field of a live update free.
response_queue.module.b247a9:
  label: equivalent
  diff: |-
    - task: asyncio.Task[HedgeResult] = field(init=False)
    + task: asyncio.Task[HedgeResult] = None
  reason: The initial value is overwritten before it is read.
response_queue.module.cb43d1:
  label: legal
  diff: |-
    - has_unsent_partial: bool = False
    + has_unsent_partial: bool = True
  reason: Partials are optional, and their text is free.
response_queue.request_live_update.8f2b32:
  label: warning
  diff: |-
    - self._live_due = True
    + self._live_due = False
  reason: Almost no live updates are sent, so live.rate warns.
response_queue.request_live_update.cbf17d:
  label: legal
  diff: |-
    - if is_receiving_audio or self._sentences or self._live_stale:
    + if is_receiving_audio and self._sentences or self._live_stale:
  reason: Updates come only around commits, as from a server that recognises whole utterances and sends on change.
segments.__init__.1b1b3d:
  label: legal
  diff: |-
    - self._stitcher = None if profile.skip_post_stitcher else PostStitcher(profile)
    + self._stitcher = None if (profile.skip_post_stitcher) and False else PostStitcher(profile)
  reason: Sentences are cut at other words.
segments.__init__.524757:
  label: legal
  diff: |-
    - self._last_clause_end = 0
    + self._last_clause_end = 1
  reason: Sentences are cut at other words.
segments.__init__.d38b77:
  label: legal
  diff: |-
    - self._max_samples = profile.max_sentence_s * SAMPLE_RATE
    + self._max_samples = profile.max_sentence_s / SAMPLE_RATE
  reason: Sentences are cut at other words.
segments._choose_chunk_length.c6164e:
  label: legal
  diff: |-
    - return max(reversed(lengths), key=lambda n: words[n].start - words[n - 1].end)
    + return max(reversed(lengths), key=lambda n: words[n].start + words[n - 1].end)
  reason: Sentences are cut at other words.
segments._choose_chunk_length.fc4b57:
  label: legal
  diff: |-
    - lengths = range(min(self._profile.pre_buffer_min_words, word_count), word_count + 1)
    + lengths = range(word_count + 1)
  reason: Sentences are cut at other words.
segments._find_boundary.6447b3:
  label: legal
  diff: |-
    - if (last.speaker, last.language) != (next_word.speaker, next_word.language):
    + if (last.speaker, last.language) == (next_word.speaker, next_word.language):
  reason: Sentences are cut at other words.
segments._find_boundary.f0fd27:
  label: legal
  diff: |-
    - if is_clause_end(last.text) and len(self._words) >= self._profile.pre_buffer_min_words:
    + if is_clause_end(last.text) and len(self._words) > self._profile.pre_buffer_min_words:
  reason: Sentences are cut at other words.
segments._is_full.e745bc:
  label: legal
  diff: |-
    - len(self._words) >= self._profile.pre_buffer_max_words
    + len(self._words) > self._profile.pre_buffer_max_words
  reason: Sentences are cut at other words.
segments._join_chunks.4d6fd1:
  label: legal
  diff: |-
    - if self._stitcher is None:
    + if self._stitcher is not None:
  reason: Sentences are cut at other words.
segments._pop_words.29593c:
  label: legal
  diff: |-
    - self._last_clause_end = 0
    + self._last_clause_end = 1
  reason: Sentences are cut at other words.
segments._pop_words.afec3e:
  label: equivalent
  diff: |-
    - self._last_clause_end = 0
    + self._last_clause_end = None
  reason: The new value has the same truth value.
segments.add.a262c5:
  label: warning
  diff: |-
    - self._words[-1].end - self._words[0].start >= self._max_samples
    - or len(self._words) >= self.MAX_WORDS
    + self._words[-1].end - self._words[0].start >= self._max_samples and len(self._words) >= self.MAX_WORDS
  reason: Unpunctuated speech is not committed. Only unpunctuated-speech, in the full suite, warns.
segments.add.d8e211:
  label: legal
  diff: |-
    - if chunk.boundary is BoundaryType.CLAUSE:
    + if chunk.boundary is not BoundaryType.CLAUSE:
  reason: Sentences are cut at other words.
service._translate_text.0075ae:
  label: legal
  diff: |-
    - profile = await components.profiles.get(pair)
    + profile = await components.profiles.get(None)
  reason: Only HealthCheck or TranslateText changes, which the contract does not cover.
service._translate_text.8259a3:
  label: legal
  diff: |-
    - translation_latency_ms=result.latency_ms,
    + translation_latency_ms=None,
  reason: Only HealthCheck or TranslateText changes, which the contract does not cover.
service._translate_text.9386ba:
  label: legal
  diff: |-
    - translated_text=result.translation.text,
    + translated_text=None,
  reason: Only HealthCheck or TranslateText changes, which the contract does not cover.
service._translate_text.95af02:
  label: legal
  diff: |-
    - Request(request.text, *pair, profile.prompt), profile.hedge_delay_s, lambda _: None
    - )
    + Request(request.text, *pair, profile.prompt), profile.hedge_delay_s, )
  reason: Only HealthCheck or TranslateText changes, which the contract does not cover.
service._translate_text.b5078a:
  label: legal
  diff: |-
    - raise RpcStatusError(StatusCode.INVALID_ARGUMENT, message)
    + raise RpcStatusError(StatusCode.INVALID_ARGUMENT, )
  reason: Only HealthCheck or TranslateText changes, which the contract does not cover.
service._translate_text.bb22e9:
  label: legal
  diff: |-
    - message = f"text has {size} bytes; send 1 to {MAX_TEXT_BYTES} bytes of non-blank text"
    + message = None
  reason: Only HealthCheck or TranslateText changes, which the contract does not cover.
service._translate_text.bcc55a:
  label: legal
  diff: |-
    - translation_latency_ms=result.latency_ms,
    - )
    + )
  reason: Only HealthCheck or TranslateText changes, which the contract does not cover.
service._translate_text.d5bbdd:
  label: legal
  diff: |-
    - pair = components.text_languages.resolve(request.src_lang, request.tgt_lang)
    + pair = components.text_languages.resolve(request.src_lang, )
  reason: Only HealthCheck or TranslateText changes, which the contract does not cover.
service._translate_text.eb920b:
  label: legal
  diff: |-
    - Request(request.text, *pair, profile.prompt), profile.hedge_delay_s, lambda _: None
    + None, profile.hedge_delay_s, lambda _: None
  reason: Only HealthCheck or TranslateText changes, which the contract does not cover.
service._translate_text.f20beb:
  label: legal
  diff: |-
    - Request(request.text, *pair, profile.prompt), profile.hedge_delay_s, lambda _: None
    + Request(request.text, *pair, profile.prompt), profile.hedge_delay_s, None
  reason: Only HealthCheck or TranslateText changes, which the contract does not cover.
service.build_translation_service.158874:
  label: legal
  diff: |-
    - await context.abort(error.code, str(error))
    + await context.abort(error.code, )
  reason: Only HealthCheck or TranslateText changes, which the contract does not cover.
service.build_translation_service.41cecb:
  label: legal
  diff: |-
    - return await _translate_text(components, request)
    + return await _translate_text(request)
  reason: Only HealthCheck or TranslateText changes, which the contract does not cover.
service.build_translation_service.6e83f2:
  label: legal
  diff: |-
    - "HealthCheck": check_health,
    + "XXHealthCheckXX": check_health,
  reason: Only HealthCheck or TranslateText changes, which the contract does not cover.
service.build_translation_service.b82033:
  label: legal
  diff: |-
    - "TranslateText": translate_text,
    + "TRANSLATETEXT": translate_text,
  reason: Only HealthCheck or TranslateText changes, which the contract does not cover.
service.build_translation_service.c66040:
  label: legal
  diff: |-
    - "TranslateText": translate_text,
    + "XXTranslateTextXX": translate_text,
  reason: Only HealthCheck or TranslateText changes, which the contract does not cover.
service.build_translation_service.e07039:
  label: legal
  diff: |-
    - await context.abort(error.code, str(error))
    + await context.abort(None, str(error))
  reason: Only HealthCheck or TranslateText changes, which the contract does not cover.
stream.__init__.09f07f:
  label: legal
  diff: |-
    - self._view = LiveView(options.diarize)
    + self._view = LiveView(None)
  reason: Diarization or the speaker's gender is ignored.
stream.__init__.dead34:
  label: equivalent
  diff: |-
    - self._stopped = False
    + self._stopped = None
  reason: The new value has the same truth value.
stream._clamp_word.c71bdc:
  label: contract-breaking
  diff: |-
    - language = word.language or self._language
    + language = word.language and self._language
  reason: Words without a language reach the tertiary with no source language, so it fails. They occur only for speech that the simulated engine does not recognise, and the translator mock cannot script a race for that.
stream._clamp_word.ef4dba:
  label: legal
  diff: |-
    - return Word(word.text, start, end, word.speaker, word.gender, language)
    + return Word(word.text, start, end, word.speaker, None, language)
  reason: Diarization or the speaker's gender is ignored.
stream._handle_request.ddbf2f:
  label: legal
  diff: |-
    - await self._write_audio(decode_pcm(request.audio), 0, 0)
    + await self._write_audio(decode_pcm(request.audio), 1, 0)
  reason: A stream in the deprecated field has no PTS for a sentence to follow.
stream._on_tick.16261a:
  label: warning
  diff: |-
    - now, view, watermark = self._loop.time(), self._view, self._session.watermark
    + now, view, watermark = None
  reason: Almost no live updates are sent, so live.rate warns.
stream._on_tick.4bdbb6:
  label: legal
  diff: |-
    - is_idle = now - self._last_request > self._idle_timeout_s
    + is_idle = now - self._last_request >= self._idle_timeout_s
  reason: Only the idle timeout changes, which the contract does not require.
stream._on_tick.4d5b01:
  label: legal
  diff: |-
    - view.unconfirmed = max(0, self._pts.samples - watermark)
    + view.unconfirmed = max(self._pts.samples - watermark)
  reason: No live updates are sent.
stream._on_tick.59e5ec:
  label: legal
  diff: |-
    - self._pts.samples > 0 and now - self._last_activity < _ACTIVITY_WINDOW_S
    + self._pts.samples > 0 and now - self._last_activity <= _ACTIVITY_WINDOW_S
  reason: The change is at most one sample, one tick or 2 ms of PTS.
stream._on_tick.5bf4df:
  label: legal
  diff: |-
    - self._pts.samples > 0 and now - self._last_activity < _ACTIVITY_WINDOW_S
    + self._pts.samples > 1 and now - self._last_activity < _ACTIVITY_WINDOW_S
  reason: The change is at most one sample, one tick or 2 ms of PTS.
stream._on_tick.753fc7:
  label: legal
  diff: |-
    - if is_idle and not self._request_lock.locked() and not self._stopped:
    + if is_idle and not self._request_lock.locked() and self._stopped:
  reason: Only the idle timeout changes, which the contract does not require.
stream._on_tick.9a2ab5:
  label: legal
  diff: |-
    - self._start_task(self._drain_and_abort(make_idle_error(self._idle_timeout_s)))
    + pass
  reason: Only the idle timeout changes, which the contract does not require.
stream._on_tick.a4160e:
  label: legal
  diff: |-
    - self._start_task(self._drain_and_abort(make_idle_error(self._idle_timeout_s)))
    + self._start_task(self._drain_and_abort(None))
  reason: Only the idle timeout changes, which the contract does not require.
stream._on_tick.be7549:
  label: legal
  diff: |-
    - if is_idle and not self._request_lock.locked() and not self._stopped:
    + if is_idle and self._request_lock.locked() and not self._stopped:
  reason: Only the idle timeout changes, which the contract does not require.
stream._on_tick.e3c328:
  label: legal
  diff: |-
    - self._start_task(self._drain_and_abort(make_idle_error(self._idle_timeout_s)))
    + self._start_task(None)
  reason: Only the idle timeout changes, which the contract does not require.
stream._read_requests.5a416c:
  label: legal
  diff: |-
    - self._last_request = self._last_activity = self._loop.time()
    + self._last_request = self._last_activity = None
  reason: No live updates are sent.
stream._recognise.68c215:
  label: legal
  diff: |-
    - self.on_error(error)
    + self.on_error(None)
  reason: Reached only if the recogniser raises an error, for which the contract has no rule.
stream._recognise.905ffa:
  label: legal
  diff: |-
    - self.on_error(error)
    + pass
  reason: Reached only if the recogniser raises an error, for which the contract has no rule.
stream._schedule_tick.74bc99:
  label: legal
  diff: |-
    - self._tick_timer = self._loop.call_at(slots * _TICK_SLOT_S, self._on_tick)
    + self._tick_timer = self._loop.call_at(slots / _TICK_SLOT_S, self._on_tick)
  reason: No live updates are sent.
stream._start_task.67d4d6:
  label: legal
  diff: |-
    - operation.close()
    + pass
  reason: Work or a timer outlives its closed call, which sends nothing more.
stream._stop.38afdc:
  label: equivalent
  diff: |-
    - self._stopped = True
    + self._stopped = None
  reason: The reader is cancelled by the same call, so it handles no later request.
stream._stop.4ff962:
  label: legal
  diff: |-
    - task.cancel()
    + pass
  reason: Work or a timer outlives its closed call, which sends nothing more.
stream.decode_pcm.5fb874:
  label: legal
  diff: |-
    - problem = "a sample is NaN or infinite"
    + problem = "A SAMPLE IS NAN OR INFINITE"
  reason: Only the wording of a status message changes.
stream.decode_pcm.9634d3:
  label: legal
  diff: |-
    - problem = "a sample is NaN or infinite"
    + problem = "XXa sample is NaN or infiniteXX"
  reason: Only the wording of a status message changes.
stream.decode_pcm.b1afab:
  label: legal
  diff: |-
    - problem = f"{len(pcm)} bytes is not a multiple of 4"
    + problem = None
  reason: Only the wording of a status message changes.
stream.module.22e9cb:
  label: legal
  diff: |-
    - _ACTIVITY_WINDOW_S = 1.5  # live updates continue this long after a chunk (up to 1 s of audio)
    + _ACTIVITY_WINDOW_S = None  # live updates continue this long after a chunk (up to 1 s of audio)
  reason: No live updates are sent.
stream.on_error.234521:
  label: legal
  diff: |-
    - self.on_update(Update(utterance_ended=True))  # commit the confirmed words
    + self.on_update(Update(utterance_ended=None))  # commit the confirmed words
  reason: Reached only if the recogniser raises an error, for which the contract has no rule.
stream.on_error.8dffcf:
  label: legal
  diff: |-
    - self.on_update(Update(utterance_ended=True))  # commit the confirmed words
    + self.on_update(None)  # commit the confirmed words
  reason: Reached only if the recogniser raises an error, for which the contract has no rule.
