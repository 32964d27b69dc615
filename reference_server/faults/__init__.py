"""Injected faults and legal variants. All are extensions that wrap the server.

registry   declares cases (faults and variants), discovers them and lists them
options    `serve --fault` and `serve --list-faults`
modifiers  decorators that wrap a component: recogniser, profiles, schema or options
translate  TranslateStream cases and their call interceptors
mllp       MLLP cases and their call interceptors
"""
