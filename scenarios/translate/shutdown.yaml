name: shutdown
about: The server gets a shutdown signal while a stream is open.
exercises: [lifecycle.shutdown-status]
streams:
  - steps: [config, silence: 200, stop_server, wait: close, cancel]
