name: add-and-remove-node
about: An admin adds the spare node, removes it, and removes it again.
exercises: [nodes.added-is-listed, nodes.removed-is-gone, nodes.unknown-gets-err]
alone: true
streams:
  - {name: add, account: admin, call: add-node}
  - {name: listed, after: add, account: admin, call: list-nodes, expect: node-listed}
  - {name: remove, after: listed, account: admin, call: remove-node}
  - {name: gone, after: remove, account: admin, call: list-nodes, expect: node-gone}
  - {name: again, after: gone, account: admin, call: remove-node, expect: no-such-node}
---
name: nodes-without-admin
about: A user who is not an admin calls the node RPCs, naming no host.
exercises: [nodes.admin-only]
streams:
  - {name: add, call: add-node}
  - {name: list, after: add, call: list-nodes}
  - {name: remove, after: list, call: remove-node}
