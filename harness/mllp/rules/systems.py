"""Rules about GetTranscribeSystemsInfo, and about each system's decoders."""

import re
from collections.abc import Mapping
from typing import Any, ClassVar

from harness.audio.text_metrics import format_quoted
from harness.core.rules import AdmissionRule, Rule, on
from harness.mllp.client import find_system
from harness.mllp.messages import System
from harness.mllp.rules.base import CallOutcomeRule, PreconditionRule
from harness.mllp.state import NO_DECODER, MllpCallState


class Coherent(CallOutcomeRule):
    """GetTranscribeSystemsInfo closes with OK and lists each system id once, with
    num_decoders_available between 0 and num_decoders.
    """

    id = "systems.coherent"
    level = "must"

    def evaluate_call(self, call: MllpCallState) -> None:
        call_info = call.call_info
        is_denied = call.is_closed_with("PERMISSION_DENIED")
        if call_info.rpc != "systems" or call_info.credential != "valid" or is_denied:
            return
        if not call.is_closed_with("OK"):
            self.fail("status OK from GetTranscribeSystemsInfo", call.outcome)
        seen_ids: set[int] = set()
        for system in call.responses:
            assert isinstance(system, System)
            total = system.available if system.total is None else system.total
            if system.id in seen_ids:
                self.fail("a unique id for each system", f"a duplicate id in {system}")
            else:
                self.expect(
                    0 <= system.available <= total,
                    "0 <= num_decoders_available <= num_decoders",
                    system,
                )
            seen_ids.add(system.id)


class LanguageCodes(Rule[MllpCallState]):
    """Each language of a system has a two-letter code, as in ISO 639-1."""

    id = "systems.language-codes"
    level = "must"

    @on(System)
    def on_system(self, system: System) -> None:
        for code in system.languages:
            self.expect(
                re.fullmatch("[A-Za-z]{2}", code),
                "a two-letter language code, such as 'en'",
                f"{format_quoted(code, 40)} in {system}",
            )


class DecodersFollowUse(PreconditionRule):
    """Each open stream lowers num_decoders_available by one until it ends, for any reason."""

    id = "systems.decoders-follow-use"
    level = "should"
    expectation = "decoders-in-use"

    def evaluate_call(self, call: MllpCallState) -> None:
        if (system := find_system(call, call.call_info.system)) and not call.has_peer_closed:
            expected = system.available + system.in_use - call.call_info.in_use
            self.expect(
                system.available == expected,
                f"num_decoders_available = {expected} within {call.thresholds.refusal_s:g} s "
                "(bounds.refusal_s)",
                system,
            )


class NoneAvailable(PreconditionRule):
    """If a system has no available decoder, a Transcribe call gets ERR_NO_RECO_AVAILABLE."""

    id = "systems.none-available"
    level = "should"
    expectation = "no-decoder"

    def evaluate_call(self, call: MllpCallState) -> None:
        if not call.has_peer_closed:
            self.expect(
                call.error and call.error.code == NO_DECODER,
                f"a response with the code {NO_DECODER} while all decoders are in use",
                call.outcome,
            )


class LimitIsStable(AdmissionRule[MllpCallState]):
    """A Transcribe call is not rejected for capacity at a concurrency that the server has already
    served.

    Other clients or an exhausted quota may be the cause, so this is a warning.
    """

    id = "systems.limit-is-stable"
    level = "should"
    probe_stream: ClassVar[Mapping[str, Any]] = {"steps": ["system", {"silence": 100}]}

    def describe_refusal(self) -> str | None:
        call = self.stream
        is_main_stream = call.call_info.rpc == "transcribe" and call.call_info.account == "main"
        has_expired = call.is_closed_with("PERMISSION_DENIED")
        # RESOURCE_EXHAUSTED after a response means that the quota ran out during the stream.
        is_refused_at_open = call.error is not None or not call.response_count
        return call.outcome if is_main_stream and is_refused_at_open and not has_expired else None
