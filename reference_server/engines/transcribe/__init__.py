"""Amazon Transcribe streaming as the recogniser, from the `transcribe` extra."""

from reference_server.errors import SetupError
from reference_server.recogniser import Recogniser


def open_recogniser(region: str) -> Recogniser:
    try:
        from reference_server.engines.transcribe.service import TranscribeRecogniser
    except ModuleNotFoundError as error:
        raise SetupError(
            f"Amazon Transcribe needs {error.name}, from the transcribe extra. "
            "In a checkout, run pip install '.[transcribe]'."
        ) from error
    return TranscribeRecogniser(region)
