"""Imported once by the fork server, so that no case has to load the protocols and clips."""

from harness.protocol.registry import PROTOCOLS, load_protocol
from hibiki_assets import fixtures, protos

for name in PROTOCOLS:
    protos.bundled(load_protocol(name).proto_file)
fixtures.clips()
