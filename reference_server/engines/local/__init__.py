"""The `local` engine: Whisper and T5 on CTranslate2, from the `whisper` extra."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from reference_server.errors import SetupError
from reference_server.recogniser import Recogniser
from reference_server.translator import Translator


def open_recogniser(model: str, allowed: Sequence[str], device: str) -> Recogniser:
    with _require_whisper_extra():
        from reference_server.engines.local.whisper import WhisperRecogniser
    return WhisperRecogniser(model, allowed, device)


def open_translator(model: str, device: str) -> Translator:
    with _require_whisper_extra():
        from reference_server.engines.local.t5 import T5Translator
    return T5Translator(model, device)


@contextmanager
def _require_whisper_extra() -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise SetupError(
            f"The local engine needs {error.name}, from the whisper extra. In a checkout, run "
            "pip install '.[whisper]', or choose --engine simulated, which needs no model."
        ) from error
