"""TranslationService, and the processing of one TranslateStream call.

service         the gRPC service and its unary RPCs
handler         validates the config, acquires a slot and loads the pair's profile
stream          passes audio to the recogniser and handles flush and end
segments        pre-buffer, smart chunking and post-stitcher: confirmed words to sentences
pts             maps sample positions to the client's clock
response_queue  translates the sentences and sends them in order
live            live transcript: committed rows and the trailing row
"""
