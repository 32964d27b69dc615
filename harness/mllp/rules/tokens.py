"""Rules about injected tokens that do not depend on which words were recognised."""

from harness.audio.text_metrics import format_quoted
from harness.core.rules import on
from harness.mllp.alignment import AlignedSegment, TokenDuplicated, TokenMissing, TokenReturned
from harness.mllp.rules.base import TextRule


class ReturnedUnmodified(TextRule):
    """An injected token is returned unmodified, in hyp_novar or hyp_var."""

    id = "tokens.returned-unmodified"
    level = "must"

    @on(TokenReturned)
    def on_returned(self, returned: TokenReturned) -> None:
        self.record_pass()

    @on(TokenMissing)
    def on_missing(self, missing: TokenMissing) -> None:
        self.fail(
            f"the token {format_quoted(missing.token.text)} in hyp_novar or hyp_var",
            "no response contains the token",
            missing.token.due,
        )


class Once(TextRule):
    """An injected token appears in hyp_novar at most once."""

    id = "tokens.once"
    level = "must"

    @on(TokenReturned)
    def on_returned(self, returned: TokenReturned) -> None:
        self.record_pass()

    @on(TokenDuplicated)
    def on_duplicated(self, duplicate: TokenDuplicated) -> None:
        self.fail(
            f"the token {format_quoted(duplicate.token.text)} once in hyp_novar",
            "the token appeared in hyp_novar again",
        )


class InOrder(TextRule):
    """Injected tokens are returned in the order in which they were sent."""

    id = "tokens.in-order"
    level = "must"

    @on(TokenReturned)
    def on_returned(self, returned: TokenReturned) -> None:
        if later := returned.overtaken_by:
            token, later_token = format_quoted(returned.token.text), format_quoted(later.text)
            self.fail(
                f"the token {token} before {later_token}, the order in which they were sent",
                f"{token} was returned after {later_token}",
            )
        elif returned.token.number > 1:
            self.record_pass()


class InPlace(TextRule):
    """A token that is sent before all of a segment's speech is returned before its text, and one
    that is sent after the speech is returned after its text.

    Some text may be on the wrong side of the token, because a recogniser may hallucinate words.
    """

    id = "tokens.in-place"
    level = "must"

    @on(AlignedSegment)
    def on_segment(self, segment: AlignedSegment) -> None:
        if not (segment.is_aligned and segment.requires_text and segment.recognised_words):
            return
        edge_ms, words = self.stream.thresholds.edge_ms, segment.recognised_words
        for token in segment.tokens:
            if token.at_ms <= segment.reference[0].start_ms - edge_ms:
                is_ordered, sent, returned = token.words_before < len(words), "before", "after"
            elif token.at_ms >= segment.reference[-1].end_ms + edge_ms:
                is_ordered, sent, returned = token.words_before > 0, "after", "before"
            else:
                continue
            if is_ordered:
                self.record_pass()
            else:
                self.fail(
                    f"the token {format_quoted(token.text)} {sent} the text, as it was sent",
                    f"it was returned {returned} all of {format_quoted(' '.join(words))}",
                )
