import socket
import subprocess
import sys

import pytest

from reference_server.cli import parse_options
from reference_server.languages import Languages, UnsupportedLanguageError
from tests.support.server import END, make_config, make_server_environment, make_speech, run_server
from tests.support.server_fakes import FakeTier


@pytest.mark.parametrize(
    ("arguments", "variable", "engine"),
    [
        ("", "", "local"),
        ("--tiers aws", "", "aws"),
        ("--engine aws", "transcribe", "transcribe+aws"),
        ("--engine aws --recogniser whisper", "transcribe", "aws"),
        ("--engine simulated", "transcribe", "simulated"),
        ("--engine simulated --tiers aws", "", "simulated+aws"),
        ("--tiers simulated", "", "whisper+simulated"),
    ],
)
def test_engine_name_is_derived_from_recogniser_and_tiers(monkeypatch, arguments, variable, engine):
    monkeypatch.setenv("STT_ENGINE", variable)
    options = parse_options(arguments.split(), [])
    assert (options.engine, options.host, options.port) == (engine, "127.0.0.1", 50053)


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("--hedge-delay=nan", "from 0 to 60"),
        ("--tier-delays=1,2", "three delays"),
        ("--engine=gpu", "invalid choice"),
        ("--profiles=.", "cannot store profiles"),
        ("--port={busy}", "--port"),
        ("--http-port={busy}", "--http-port"),
    ],
)
def test_invalid_option_prints_one_line_and_exits_2(argument, message):
    command = [sys.executable, "-m", "reference_server", "--engine=simulated", "--port=0"]
    with socket.create_server(("127.0.0.1", 0)) as busy:
        command += ["--profiles=:memory:", argument.format(busy=busy.getsockname()[1])]
        process = subprocess.run(
            command, capture_output=True, text=True, env=make_server_environment(), timeout=60
        )
    (line,) = process.stderr.splitlines()
    assert (process.returncode, process.stdout) == (2, "")
    assert message in line


def test_unsupported_pair_error_lists_supported_languages():
    tier = FakeTier(0, "", pairs={("en", "de"), ("en", "fr")})
    languages = Languages([tier], {"en", "ja", "auto"})
    assert languages.get_example_pairs() == [("en", "de"), ("en", "fr")]
    assert languages.resolve("auto", "fr-CA") == ("auto", "fr")
    with pytest.raises(UnsupportedLanguageError, match=r"supported: de, fr\. .* --tiers aws"):
        languages.resolve("en", "ja")
    assert Languages([FakeTier(0, "")], {"en"}).resolve("en", "zh_tw") == ("en", "zh-TW")


EXTENDED = """
import sys
from reference_server import cli, extension

class Spy(extension.Extension):
    models = ("small", "large")

    @staticmethod
    def add_options(parser):
        parser.add_argument("--suffix")

    def wrap_recogniser(self, inner):
        self.inner, self.languages = inner, inner.languages
        return self

    def open(self, options, listener):
        self.model = options.model
        return self.inner.open(options, listener)

    def wrap_handler(self, inner, components):
        async def wrapped(requests, context):
            async for response in inner(requests, context):
                if response.HasField("sentence"):
                    response.sentence.translated_text = self.model + self.options.suffix
                yield response
        return wrapped

sys.exit(cli.main(extensions=[Spy]))
"""


def test_extension_wraps_components_and_receives_only_allowed_models():
    with run_server("--suffix=!", program=("-c", EXTENDED)) as server:
        assert server.ready["whisper_models"] == ["small", "large"]
        for requested, expected in (("large", "large!"), ("someone/model", "!")):
            requests = [make_config(whisper_model=requested), *make_speech("word-1"), END]
            assert server.get_sentences(requests)[0].translated_text == expected
