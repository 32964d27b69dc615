"""Decides whether a request asks for a translation, and into which language."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

# The English name, then the native name. A placeholder uses the latter, to be in the right script.
LANGUAGE_NAMES = {
    "ar": ("Arabic", "العربية"),
    "bg": ("Bulgarian", "български"),
    "cs": ("Czech", "čeština"),
    "da": ("Danish", "dansk"),
    "de": ("German", "Deutsch"),
    "el": ("Greek", "ελληνικά"),
    "es": ("Spanish", "español"),
    "fa": ("Persian", "فارسی"),
    "fi": ("Finnish", "suomi"),
    "fr": ("French", "français"),
    "he": ("Hebrew", "עברית"),
    "hi": ("Hindi", "हिन्दी"),
    "hu": ("Hungarian", "magyar"),
    "id": ("Indonesian", "Bahasa Indonesia"),
    "it": ("Italian", "italiano"),
    "ja": ("Japanese", "日本語"),
    "ko": ("Korean", "한국어"),
    "nl": ("Dutch", "Nederlands"),
    "no": ("Norwegian", "norsk"),
    "pl": ("Polish", "polski"),
    "pt": ("Portuguese", "português"),
    "ro": ("Romanian", "română"),
    "ru": ("Russian", "русский"),
    "sv": ("Swedish", "svenska"),
    "th": ("Thai", "ไทย"),
    "tr": ("Turkish", "Türkçe"),
    "uk": ("Ukrainian", "українська"),
    "ur": ("Urdu", "اردو"),
    "vi": ("Vietnamese", "Tiếng Việt"),
    "zh": ("Chinese", "中文"),
}
_CODES = {name.lower(): code for code, names in LANGUAGE_NAMES.items() for name in names}
_NAME = f"(?<![a-z])({'|'.join(_CODES)})(?![a-z])"
_END = r"(?:[-_][a-z]{2,4})?(?![a-z'’])"
_AMBIGUOUS_CODES = {"he", "hi", "id", "it", "no"}  # also English words, so they need quotes
_UNAMBIGUOUS_CODE = "|".join(sorted(LANGUAGE_NAMES.keys() - _AMBIGUOUS_CODES))
_ANY_CODE = "|".join(LANGUAGE_NAMES)
_TRANSLATE_INTO = r"(?<!not )(?<!never )(?<!n't )translat[^.\n]{0,100}?\b(?:in)?to "
# Patterns that state the target language, the most reliable first.
_DIRECTIVE_PATTERNS = [
    re.compile(pattern)
    for pattern in (
        rf"{_TRANSLATE_INTO}{_NAME}",
        rf"{_TRANSLATE_INTO}({_UNAMBIGUOUS_CODE}){_END}",
        rf"{_TRANSLATE_INTO}the language with the code \"(?!en\b)([a-z]{{2,3}})\b",
        rf"\b(?:target|tgt)[\w ]{{0,10}}[\s:=>\"'`(]{{1,5}}({_UNAMBIGUOUS_CODE}){_END}",
        rf"\b(?:target|tgt|output lang)[\w ]{{0,13}}[\s:=>\"'`(]{{1,5}}{_NAME}",
        rf"\ben(?:[-_][a-z]{{2}})? ?(?:-?>|→|:|(?:in)?to) ?({_ANY_CODE}){_END}",
    )
]
# Patterns that name a language, which may be the target or not.
_MENTION_PATTERNS = [
    re.compile(pattern)
    for pattern in (
        rf"\b(?:in)?to {_NAME}",
        rf"\b(?:in)?to ({_UNAMBIGUOUS_CODE}){_END}",
        rf"\b(?:code|lang\w*)[\s:=>\"'`(]{{1,5}}({_UNAMBIGUOUS_CODE}){_END}",
        rf"[\"'`(]({_ANY_CODE})(?:[-_][a-z]{{2,4}})?[\"'`)]",
        f"(?!polish){_NAME}",  # without context, "polish" is more likely the verb
    )
]
_OTHER_NAME = re.compile(r"[Tt]ranslat[^.\n]{0,100}?\b(?:in)?to (?!English)([A-Z][a-z]{2,20})")
# A post-stitcher's prompt may mention translation too: "Do not translate", "before translation".
_TRANSLATION_REQUEST = re.compile(
    r"(?:^|[.!?:,;>\"] ?|\b(?:please|and|then|now|you|must|is to) )translate\b"
    r"|\b(?:you are|you're|act as) (?:an?|the) (?:[\w-]+ ){0,4}(?:translator|interpreter)\b"
    r"|\b(?:give|return|output|write|provide|with) (?:only )?(?:the|an?|its) translation\b",
    re.MULTILINE,
)


@dataclass(frozen=True)
class PromptLanguages:
    """The languages other than English in a prompt, each tuple with the most reliable first."""

    requested: tuple[str, ...]  # that the prompt states as its target
    mentioned: tuple[str, ...]  # including `requested`
    unlisted: str | None  # the name of a target that is not in LANGUAGE_NAMES
    is_translation: bool  # False for a post-stitcher's prompt

    def is_sole_target(self, language: str) -> bool:
        return (self.requested or self.mentioned) == (language,)

    def resolve_target(self, stream_languages: Sequence[str]) -> str | None:
        """Return the language of the stream that made the request.

        `stream_languages` are those of the candidate streams, the most likely first. If the prompt
        states another target and never names the stream's, return that target, as a model would:
        otherwise the mock would hide a server that ignores tgt_lang.
        """
        confirmed = [language for language in self.mentioned if language in stream_languages]
        ranked = (*confirmed, *self.requested, *stream_languages, *self.mentioned)
        return ranked[0] if ranked else self.unlisted


def find_prompt_languages(instructions: str, text: str) -> PromptLanguages:
    first, second = _scan_prompt(instructions), _scan_prompt(text)
    requested = tuple(dict.fromkeys(first.requested + second.requested))
    return PromptLanguages(
        requested,
        tuple(dict.fromkeys(requested + first.mentioned + second.mentioned)),
        first.unlisted or second.unlisted,
        first.is_translation or second.is_translation,
    )


@lru_cache(maxsize=16)  # a server repeats its instructions in every request
def _scan_prompt(prompt: str) -> PromptLanguages:
    lowercase = prompt.lower()
    requested, mentioned = (
        tuple(_CODES.get(name, name) for pattern in patterns for name in pattern.findall(lowercase))
        for patterns in (_DIRECTIVE_PATTERNS, _MENTION_PATTERNS)
    )
    unlisted = match[1] if (match := _OTHER_NAME.search(prompt)) else None
    is_translation = requested or mentioned or unlisted or _TRANSLATION_REQUEST.search(lowercase)
    return PromptLanguages(requested, mentioned, unlisted, bool(is_translation))
