"""Faults in the words that are recognised, and in their translation."""

from dataclasses import replace

from hibiki_assets.fixtures import SAMPLE_RATE
from reference_server.faults.modifiers import RecognitionState, on_recognition
from reference_server.faults.registry import fault
from reference_server.faults.translate.interceptors import Call, on_live, on_partial, on_sentence
from reference_server.messages import Message
from reference_server.recogniser import Update


@fault("source-text-garbled", "speech.words-match", "questions")
@on_sentence
def corrupt_source_text(call: Call, sentence: Message) -> None:
    """Each word of source_text is reversed."""
    sentence.source_text = " ".join(word[::-1] for word in sentence.source_text.split())


@fault("translation-is-source", "speech.target-language", "questions", defect="translation-stops")
@on_sentence
def copy_source_to_translation(call: Call, sentence: Message) -> None:
    """translated_text is the source text, though the status names a tier."""
    sentence.translated_text = sentence.source_text


@fault(
    "falls-back-to-source",
    "speech.target-language",
    "flush-each-utterance",
    defect="translation-stops",
)
@on_sentence
def copy_source_to_later_translations(call: Call, sentence: Message) -> None:
    """From a stream's second sentence on, translated_text is the source text."""
    if call.sentences > 1:
        sentence.translated_text = sentence.source_text


@fault("translator-declines", "speech.translation-matches", "questions")
@on_sentence
def replace_translation_with_apology(call: Call, sentence: Message) -> None:
    """Every translation is replaced with the model's refusal to translate."""
    sentence.translated_text = "申し訳ありませんが、お手伝いできません。"


@fault("translation-one-behind", "speech.translation-matches", "flush-each-utterance")
@on_sentence
def use_previous_translation(call: Call, sentence: Message) -> None:
    """Each sentence after the first has the translation of the previous sentence."""
    current = sentence.translated_text
    sentence.translated_text = call.data.get("previous", current)
    call.data["previous"] = current


@fault("question-answered", "speech.plausible-translation", "questions", defect="question-answered")
@on_sentence
def respond_to_question(call: Call, sentence: Message) -> None:
    """A question is answered instead of translated."""
    sentence.translated_text = sentence.translated_text.replace("何ですか？", "木星です。")


@fault("translation-with-commentary", "speech.plausible-translation", "pts-from-zero")
@on_sentence
def append_commentary(call: Call, sentence: Message) -> None:
    """The model adds a note on its translation."""
    sentence.translated_text += (
        "（注：これは英語からの翻訳です。文脈によっては、別の言い方のほうが自然な場合もあります。"
        "ほかにも必要であれば、お知らせください。）"
    )


@fault("many-words-wrong", "speech.error-rate", "long-utterance")
@on_sentence
def corrupt_source_words(call: Call, sentence: Message) -> None:
    """Two words in five of source_text are wrong."""
    words = sentence.source_text.split()
    wrong = {1: "uh", 3: "hm"}
    sentence.source_text = " ".join(wrong.get(n % 5, word) for n, word in enumerate(words))


@fault(
    "first-words-lost-after-pause",
    "speech.first-words-kept",
    "pts-through-pauses",
    defect="deaf-after-pause",
)
@on_recognition
def drop_words_after_pause(state: RecognitionState, update: Update) -> Update:
    """The first two words after a 1 s pause are dropped."""
    retained = []
    for word in update.words:
        if (
            state.last_end is not None
            and word is update.words[0]
            and word.start - state.last_end > SAMPLE_RATE
        ):
            state.data["drop_count"] = 2
        if state.data.get("drop_count"):
            state.data["drop_count"] -= 1
        else:
            retained.append(word)
    return replace(update, words=retained)


@fault("source-text-loops", "speech.no-loops", "pts-from-zero", defect="repetition")
@on_sentence
def repeat_source_tail(call: Call, sentence: Message) -> None:
    """source_text repeats its last two words five times."""
    sentence.source_text += f" {' '.join(sentence.source_text.split()[-2:])}" * 5


@fault("translation-loops", "speech.no-loops", "pts-from-zero", defect="repetition")
@on_sentence
def repeat_translation_tail(call: Call, sentence: Message) -> None:
    """translated_text repeats its last five characters four times."""
    sentence.translated_text += sentence.translated_text[-5:] * 4


@fault("word-echoed-at-join", "speech.no-loops", "flush-each-utterance", defect="repetition")
@on_sentence
def repeat_previous_word(call: Call, sentence: Message) -> None:
    """Each sentence begins with the last word of the previous sentence."""
    echo = call.data.get("last", [])
    call.data["last"] = sentence.source_text.split()[-1:]
    sentence.source_text = " ".join([*echo, sentence.source_text])


@fault(
    "character-cut-in-half", "speech.clean-text", "end-with-speech-pending", defect="broken-text"
)
@on_sentence
def truncate_last_character(call: Call, sentence: Message) -> None:
    """A translation loses its last byte, which breaks a multibyte character."""
    sentence.translated_text = sentence.translated_text.encode()[:-1].decode(errors="replace")


@fault("token-in-first-guess", "speech.clean-text", "end-with-speech-pending", defect="broken-text")
@on_live
def insert_token_in_hypothesis(call: Call, live: Message) -> None:
    """The first live update has no rows, and buffer_transcription contains a decoder token."""
    if not call.data.get("sent"):
        call.data["sent"] = True
        del live.lines[:]
        live.buffer_transcription += "<|notimestamps|>"


@fault("token-in-partial", "speech.clean-text", "hedge-each-winner", defect="broken-text")
@on_partial
def insert_token_in_partial(call: Call, partial: Message) -> None:
    """Partials begin with a decoder's token."""
    partial.text = f"<pad>{partial.text}"


@fault(
    "translation-has-preamble",
    "speech.clean-text",
    "end-with-speech-pending",
    defect="translation-debris",
)
@on_sentence
def insert_preamble(call: Call, sentence: Message) -> None:
    """Each translation begins with "Translation:", as the model wrote it."""
    sentence.translated_text = f"Translation: {sentence.translated_text}"


@fault(
    "translation-read-as-latin1",
    "speech.clean-text",
    "questions",
    defect="translation-debris",
    args="--pair en:de",
)
@on_sentence
def decode_as_latin1(call: Call, sentence: Message) -> None:
    """The UTF-8 bytes of each translation are decoded as Latin-1."""
    sentence.translated_text = sentence.translated_text.encode().decode("latin-1")


@fault(
    "translation-stops-at-comma",
    "speech.plausible-translation",
    "long-utterance",
    defect="translation-debris",
    args="--pair en:de",
)
@on_sentence
def truncate_at_comma(call: Call, sentence: Message) -> None:
    """Each translation ends after its first clause."""
    sentence.translated_text = sentence.translated_text.partition(",")[0]


@fault("speaker-labels-drift", "speech.stable-speakers", "two-voices", defect="speaker-drift")
@on_sentence
def assign_new_speaker_per_turn(call: Call, sentence: Message) -> None:
    """With diarization, every turn gets a new speaker."""
    if call.config.enable_diarization:
        sentence.speaker_id = call.sentences
