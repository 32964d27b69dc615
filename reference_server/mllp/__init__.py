"""The MLLP-TTP streaming API, on the same port and recognisers as TranslateStream."""
