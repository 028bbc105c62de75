"""What a server tells its clients and its operators about the model that it has loaded."""

from dataclasses import dataclass

from denoised.decoding.parameters import Parameters


@dataclass(frozen=True, kw_only=True)
class ServerFacts:
    name: str
    architecture: str
    path: str
    backend: str
    threads: int
    offloaded_layers: int
    longest: int  # of a prompt with its reply
    default_limit: int | None  # on the output of a request that sets none
    parameters: Parameters  # of a request that sets none
