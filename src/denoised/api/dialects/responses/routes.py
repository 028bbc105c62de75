"""The routes of the Responses API."""

from typing import ClassVar

from denoised.api.dialects.counting import COUNT, CountingBody
from denoised.api.dialects.dialect import Answer, Dialect, GeneratingRoute, TokenisingRoute
from denoised.api.dialects.responses.body import ResponsesBody
from denoised.api.dialects.responses.writer import ResponsesWriter
from denoised.api.schemas import object_schema
from denoised.serving.model import Model
from denoised.settings import Settings


class CountResponsesBody(ResponsesBody, CountingBody):
    param: ClassVar[str] = "input"

    def answer(self, model: Model, settings: Settings) -> Answer:
        count = self.input_tokens(model, settings)
        return Answer({"object": "response.input_tokens", "input_tokens": count})


RESPONSES = Dialect(
    routes=[
        GeneratingRoute(
            paths=["/v1/responses", "/responses"],
            summary="A response",
            reply=object_schema(
                id="string",
                object="string",
                status="string",
                model="string",
                output="array",
                usage="object",
            ),
            body=ResponsesBody,
            writer=ResponsesWriter,
        ),
        TokenisingRoute(
            paths=["/v1/responses/input_tokens", "/responses/input_tokens"],
            summary="The length of a response's prompt",
            reply=COUNT,
            body=CountResponsesBody,
        ),
    ]
)
