"""The settings of one language pair."""

from typing import Annotated

from msgspec import Meta, Struct

DEFAULT_HEDGE_DELAY_S, MAX_HEDGE_DELAY_S = 1.0, 60

_Words = Annotated[int, Meta(ge=1, le=200)]
_Seconds = Annotated[float, Meta(ge=0.5, le=60)]


class Profile(Struct, frozen=True, kw_only=True):
    """Fields are independent, so concurrent updates to different fields always merge."""

    pre_buffer_min_words: _Words = 4  # minimum chunk length for a split inside a sentence
    pre_buffer_max_words: _Words = 16
    pre_buffer_max_s: _Seconds = 4.0
    smart_chunking: bool = True
    skip_post_stitcher: bool = False
    max_sentence_s: _Seconds = 12.0
    prompt: Annotated[str, Meta(max_length=4000)] = ""
    hedge_delay_s: Annotated[float, Meta(ge=0, le=MAX_HEDGE_DELAY_S)] = DEFAULT_HEDGE_DELAY_S
