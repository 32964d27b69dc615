"""Rules about the admin RPCs: AddASRNode, ListASRNodes and RemoveASRNode."""

from harness.mllp.codec import METHODS
from harness.mllp.messages import NODE_RPCS, Node, NodeResponse
from harness.mllp.rules.base import CallOutcomeRule, PreconditionRule
from harness.mllp.state import MllpCallState


class _NodeListingRule(PreconditionRule):
    def evaluate_call(self, call: MllpCallState) -> None:
        node, should_be_listed = Node(*call.call_info.node or ()), self.expectation == "node-listed"
        self.expect(
            call.is_closed_with("OK") and (node in call.responses) == should_be_listed,
            f"ListASRNodes to {'include' if should_be_listed else 'omit'} {node} and close with OK",
            f"the list [{', '.join(map(str, call.responses[:10]))}]; {call.closed}",
        )


class AddedIsListed(_NodeListingRule):
    """ListASRNodes includes a node that AddASRNode accepted."""

    id = "nodes.added-is-listed"
    level = "should"
    expectation = "node-listed"


class RemovedIsGone(_NodeListingRule):
    """ListASRNodes omits a node that RemoveASRNode removed."""

    id = "nodes.removed-is-gone"
    level = "should"
    expectation = "node-gone"


class UnknownGetsErr(PreconditionRule):
    """RemoveASRNode for an unknown node returns the code ERR, with details."""

    id = "nodes.unknown-gets-err"
    level = "ours"
    expectation = "no-such-node"

    def evaluate_call(self, call: MllpCallState) -> None:
        is_rejected = any(
            isinstance(response, NodeResponse) and response.code == "ERR" and response.details
            for response in call.responses
        )
        self.expect(
            is_rejected,
            "a RemoveASRNode response with the code ERR and non-empty details",
            "; ".join(map(str, [*call.responses, call.closed])),
        )


class AdminOnly(CallOutcomeRule):
    """AddASRNode, ListASRNodes and RemoveASRNode end with PERMISSION_DENIED for a user who is not
    an admin.
    """

    id = "nodes.admin-only"
    level = "ours"

    def evaluate_call(self, call: MllpCallState) -> None:
        call_info = call.call_info
        is_regular_user = call_info.account == "main" and call_info.credential == "valid"
        if call_info.rpc in NODE_RPCS and is_regular_user:
            expected = f"status PERMISSION_DENIED from {METHODS[call_info.rpc][0]} for a non-admin"
            self.expect(call.is_closed_with("PERMISSION_DENIED"), expected, call.outcome)
