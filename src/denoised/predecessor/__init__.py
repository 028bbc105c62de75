"""The interface of llama-diffusion-http, the server that this one replaces.

Its size fields come in here, and its audit records and `/memory` keys go out here, each with the
name, place and type that it had. No other package needs its words.
"""
