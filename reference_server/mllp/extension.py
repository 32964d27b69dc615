"""Adds MLLPStreaming and its options to a server."""

import os
import re
from argparse import ArgumentParser
from typing import TYPE_CHECKING

from reference_server.extension import Extension
from reference_server.storage import get_data_path

if TYPE_CHECKING:  # `--help` imports extensions, so avoid slow imports
    from reference_server.components import ServerComponents
    from reference_server.server.grpc_server import Service

NODE_KEY_VARIABLE = "MLLP_NODE_KEY"


class Mllp(Extension):
    @staticmethod
    def add_options(parser: ArgumentParser) -> None:
        add = parser.add_argument_group(
            "MLLP",
            "There is no default account. MLLP_USER and MLLP_PASSWORD define one without showing "
            f"it on the command line. A server and its nodes share {NODE_KEY_VARIABLE}.",
        ).add_argument
        for flag, metavar, text in (
            ("--mllp-user", "NAME:SECRET", "an account with no limits"),
            ("--mllp-admin", "NAME", "allow this account to list and change nodes"),
            ("--mllp-language", "CODE:NAME", "a system to offer (default: en:English)"),
        ):
            add(flag, metavar=metavar, action="append", default=[], help=f"{text}; repeatable")
        add("--mllp-users", metavar="FILE", help="accounts with their limits, in TOML")
        add(
            "--mllp-usage",
            metavar="FILE",
            help="usage database (default: ~/.local/share/hibiki-harness/mllp-usage.sqlite, "
            "or memory with --supervised)",
        )

    def wrap_services(self, services: list[Service], components: ServerComponents) -> list[Service]:
        from reference_server.errors import SetupError
        from reference_server.mllp.accounts import read_accounts
        from reference_server.mllp.api import Api
        from reference_server.mllp.auth import Authenticator
        from reference_server.mllp.decoder_pool import DecoderPool
        from reference_server.mllp.decoders import LocalDecoderProvider
        from reference_server.mllp.service import build_mllp_service
        from reference_server.mllp.usage import Usage

        options = self.options
        accounts = read_accounts(options.mllp_user, options.mllp_users, options.mllp_admin)
        node_key = os.environ.get(NODE_KEY_VARIABLE, "").strip()
        if not re.fullmatch(r"([ -~]{16,1000})?", node_key):
            raise SetupError(f"{NODE_KEY_VARIABLE} must be 16 to 1000 characters of plain ASCII")
        languages = {"en": "English"} if not options.mllp_language else {}
        for argument in options.mllp_language:
            code, _, name = argument.partition(":")
            if not (len(code) == 2 and code in components.recogniser.languages and name):
                raise SetupError(
                    f"--mllp-language {argument}: expected CODE:NAME, such as es:Spanish, with a "
                    "two-letter code that the recogniser supports"
                )
            languages[code] = name
        is_persistent = accounts and not options.supervised
        default = get_data_path("mllp-usage.sqlite") if is_persistent else ":memory:"
        usage = Usage(options.mllp_usage or default)
        pool = DecoderPool(LocalDecoderProvider(components, languages), node_key)
        api = Api(components, Authenticator(accounts, node_key), usage, pool)
        return [*services, build_mllp_service(api)]
