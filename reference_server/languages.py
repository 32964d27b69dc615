"""Punctuation and spacing rules, and resolution of language codes to supported pairs."""

from collections.abc import Collection, Sequence

from grpc import StatusCode

from reference_server.errors import RpcStatusError
from reference_server.recogniser import AUTO
from reference_server.translator import Pair, Translator

# Supported by a tier whose `pairs` is None. The list is closed, so that typos are rejected.
_CODES = """
    af am ar az bg bn bs ca cs cy da de el en es es-MX et fa fi fr fr-CA ga gu ha he hi hr ht hu
    hy id is it ja ka kk kn ko lt lv mk ml mn mr ms mt nl no pa pl ps pt pt-PT ro ru si sk sl so
    sq sr sv sw ta te th tl tr uk ur uz vi zh zh-TW
"""
LANGUAGES = frozenset(_CODES.split())
UNSPACED = frozenset({"ja", "th", "zh"})  # written without spaces between words

_COMMON_PAIRS = [("en", target) for target in ("ja", "de", "fr", "es", "ro")]

_CLOSING_MARKS = "\"'”’»)」』"
_FULL_STOPS = tuple(".?!。？！؟।")
_CLAUSE_MARKS = tuple(",;:—、，；：،")
_ABBREVIATIONS = frozenset({"mr.", "mrs.", "ms.", "dr.", "prof.", "st.", "vs.", "e.g.", "i.e."})


def get_word_separator(language: str) -> str:
    return "" if language.partition("-")[0] in UNSPACED else " "


def is_sentence_end(word: str, *, strict: bool = False) -> bool:
    """With `strict`, ignore an ellipsis and a full stop inside quotes or brackets."""
    if strict:
        has_mark = word.endswith(_FULL_STOPS)
    else:
        word = word.rstrip(_CLOSING_MARKS)
        has_mark = word.endswith((*_FULL_STOPS, "…"))
    return has_mark and word.lower() not in _ABBREVIATIONS


def is_clause_end(word: str) -> bool:
    return word.rstrip(_CLOSING_MARKS).endswith(_CLAUSE_MARKS)


class UnsupportedLanguageError(RpcStatusError):
    def __init__(self, field: str, code: str, supported: Collection[str], remedy: str = "") -> None:
        problem = f"{code[:32]!r} is not supported" if code else "is missing"
        message = f"{field} {problem}; supported: {', '.join(sorted(supported))}{remedy}"
        super().__init__(StatusCode.INVALID_ARGUMENT, message)
        self.field = field


class Languages:
    """The pairs that at least one tier translates and whose source language is in `sources`."""

    def __init__(self, tiers: Sequence[Translator], sources: Collection[str]) -> None:
        self._targets: dict[str, set[str]] = {}
        for tier in tiers:
            if tier.pairs is None:
                for source in LANGUAGES.intersection(sources):
                    self._targets.setdefault(source, set()).update(LANGUAGES)
            for source, target in tier.pairs or ():
                if source in sources:
                    self._targets.setdefault(source, set()).add(target)
        if AUTO in sources:
            self._targets[AUTO] = set().union(*self._targets.values())
        is_limited = all(tier.pairs is not None for tier in tiers)
        self._remedy = ". For other pairs, start the server with --tiers aws" if is_limited else ""

    def resolve(self, src_lang: str, tgt_lang: str) -> Pair:
        source = _match_language(src_lang, self._targets.keys())
        if source is None:
            raise UnsupportedLanguageError("src_lang", src_lang, self._targets.keys(), self._remedy)
        target = _match_language(tgt_lang, self._targets[source])
        if target is None:
            raise UnsupportedLanguageError(
                "tgt_lang", tgt_lang, self._targets[source], self._remedy
            )
        return source, target

    def get_example_pairs(self) -> list[Pair]:
        """Return up to five supported pairs, preferring _COMMON_PAIRS."""
        common = [pair for pair in _COMMON_PAIRS if pair[1] in self._targets.get(pair[0], ())]
        return (
            common or [(source, min(codes)) for source, codes in self._targets.items() if codes][:5]
        )


def _match_language(code: str, supported: Collection[str]) -> str | None:
    """Ignore the region unless that variant is supported: en_US is en, zh-tw is zh-TW."""
    language, _, region = code.strip().replace("_", "-").partition("-")
    candidates = (f"{language.lower()}-{region.upper()}", language.lower())
    return next((candidate for candidate in candidates if candidate in supported), None)
