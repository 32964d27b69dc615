name: bad-logins
about: One login with a wrong password and one with an unknown user, too few to lock an account.
exercises: [auth.bad-login-gets-no-token, auth.bad-login-gets-err]
streams:
  - {name: wrong-password, call: login, credential: wrong}
  - {name: unknown-user, call: login, credential: forged}
---
name: no-valid-token
about: The systems list and Transcribe with no token, a fabricated token and a modified token.
exercises: [auth.token-required]
streams:
  - name: systems-missing
    call: systems
    credential: missing
  - name: systems-wrong
    after: systems-missing
    call: systems
    credential: wrong
  - name: systems-forged
    after: systems-wrong
    call: systems
    credential: forged
  - name: transcribe-missing
    after: systems-forged
    credential: missing
    steps: [system, silence: 200]
  - name: transcribe-wrong
    after: transcribe-missing
    credential: wrong
    steps: [system, silence: 200]
  - name: transcribe-forged
    after: transcribe-wrong
    credential: forged
    steps: [system, silence: 200]
---
name: no-valid-token-for-nodes
about: >
  The node RPCs with no token and with a fabricated one. The requests name no host, so even a server
  that accepts them has nothing to change.
exercises: [auth.token-required]
streams:
  - {name: add-missing, call: add-node, credential: missing}
  - {name: list-missing, after: add-missing, call: list-nodes, credential: missing}
  - {name: remove-missing, after: list-missing, call: remove-node, credential: missing}
  - {name: add-wrong, after: remove-missing, call: add-node, credential: wrong}
  - {name: list-wrong, after: add-wrong, call: list-nodes, credential: wrong}
  - {name: remove-wrong, after: list-wrong, call: remove-node, credential: wrong}
---
name: expired-token
about: A token is used after its expiry_date.
exercises: [auth.expired-token-refused]
streams:
  - {name: systems, call: systems, credential: expired}
  - {name: transcribe, after: systems, credential: expired, steps: [system, silence: 200]}
---
name: token-used-again
about: One token is used for several consecutive calls.
exercises: [auth.valid-token-accepted, systems.coherent, systems.language-codes]
streams:
  - {name: first, call: systems}
  - {name: second, after: first, call: systems}
  - {name: third, after: second, call: systems}
