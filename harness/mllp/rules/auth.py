"""Rules about GetAuthToken, and about the auth token that every other RPC requires."""

from typing import ClassVar

from harness.core.rules import Rule, on
from harness.mllp.codec import METHODS
from harness.mllp.messages import Credential, LoginResponse
from harness.mllp.rules.base import CallOutcomeRule
from harness.mllp.state import MllpCallState

MAX_CLOCK_OFFSET_S = 86_400  # allows for any clock skew or time zone error


def _get_login_responses(call: MllpCallState) -> list[LoginResponse]:
    return [response for response in call.responses if isinstance(response, LoginResponse)]


def _is_bad_login(call: MllpCallState) -> bool:
    return call.call_info.rpc == "login" and call.call_info.credential != "valid"


def _is_denied(call: MllpCallState) -> bool:
    return call.is_closed_with("PERMISSION_DENIED") or call.is_closed_with("UNAUTHENTICATED")


class ExpiryDate(Rule[MllpCallState]):
    """A token's expiry_date is a UNIX timestamp that is less than one day in the past."""

    id = "auth.expiry-date"
    level = "must"

    @on(LoginResponse)
    def on_login_response(self, response: LoginResponse) -> None:
        if response.code == "OK" and response.has_token:
            self.expect(
                response.lifetime_s > -MAX_CLOCK_OFFSET_S,
                "an expiry_date in the future, in seconds since the UNIX epoch",
                f"an expiry_date {-response.lifetime_s / 86_400:.1f} days in the past",
            )


class BadLoginGetsNoToken(CallOutcomeRule):
    """GetAuthToken returns no token for a wrong password or an unknown user."""

    id = "auth.bad-login-gets-no-token"
    level = "must"

    def evaluate_call(self, call: MllpCallState) -> None:
        if not _is_bad_login(call):
            return
        responses = _get_login_responses(call)
        if accepted := [login for login in responses if login.code == "OK" and login.has_token]:
            self.fail("no token for invalid credentials", accepted[0])
        elif responses or _is_denied(call):
            self.record_pass()


class BadLoginGetsErr(CallOutcomeRule):
    """GetAuthToken reports invalid credentials in its response, with the code ERR."""

    id = "auth.bad-login-gets-err"
    level = "ours"

    def evaluate_call(self, call: MllpCallState) -> None:
        if _is_bad_login(call):
            codes = [response.code for response in _get_login_responses(call)]
            self.expect(
                codes == ["ERR"],
                "one GetAuthToken response with the code ERR",
                f"response codes: {', '.join(codes) or 'none'}; {call.outcome}",
            )


class ValidTokenAccepted(CallOutcomeRule):
    """GetTranscribeSystemsInfo and Transcribe accept a token until its expiry_date."""

    id = "auth.valid-token-accepted"
    level = "must"

    def evaluate_call(self, call: MllpCallState) -> None:
        call_info = call.call_info
        if call_info.credential != "valid" or call_info.rpc not in ("systems", "transcribe"):
            return
        if not _is_denied(call):
            if call.response_count:
                self.record_pass()
        elif call.now - call.opened_at < call_info.valid_for_s:
            self.fail(
                f"the token to be accepted until its expiry_date, in {call_info.valid_for_s:.0f} s",
                call.outcome,
            )


class _PermissionDeniedRule(CallOutcomeRule):
    credentials: ClassVar[tuple[Credential, ...]]

    def evaluate_call(self, call: MllpCallState) -> None:
        call_info = call.call_info
        if call_info.rpc != "login" and call_info.credential in self.credentials:
            has_result = call.responses or call.transcript.segment.recognised_words
            self.expect(
                call.is_closed_with("PERMISSION_DENIED") and not has_result,
                f"status PERMISSION_DENIED and no result from {METHODS[call_info.rpc][0]} "
                f"when the auth token is {call_info.credential}",
                f"{call.closed}; responses received: {call.response_count}",
            )


class TokenRequired(_PermissionDeniedRule):
    """Without a valid auth token, every RPC but GetAuthToken ends with PERMISSION_DENIED."""

    id = "auth.token-required"
    level = "must"
    credentials = ("missing", "wrong", "forged")


class ExpiredTokenRefused(_PermissionDeniedRule):
    """A call with a token that is past its expiry_date ends with PERMISSION_DENIED."""

    id = "auth.expired-token-refused"
    level = "should"
    credentials = ("expired",)
