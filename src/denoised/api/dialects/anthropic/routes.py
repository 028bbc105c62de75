"""The routes of the Messages API."""

from typing import ClassVar

from denoised.api.dialects.anthropic.body import MessagesBody
from denoised.api.dialects.anthropic.writer import MessagesWriter, messages_error
from denoised.api.dialects.counting import COUNT, CountingBody
from denoised.api.dialects.dialect import Dialect, GeneratingRoute, TokenisingRoute
from denoised.api.errors import ErrorShape
from denoised.api.schemas import object_schema


class CountMessagesBody(MessagesBody, CountingBody):
    param: ClassVar[str] = "messages"


ANTHROPIC = Dialect(
    routes=[
        GeneratingRoute(
            paths=["/v1/messages"],
            summary="A message of Anthropic's API",
            reply=object_schema(
                id="string", type="string", model="string", content="array", usage="object"
            ),
            body=MessagesBody,
            writer=MessagesWriter,
        ),
        TokenisingRoute(
            paths=["/v1/messages/count_tokens"],
            summary="The length of a message's prompt",
            reply=COUNT,
            body=CountMessagesBody,
        ),
    ],
    errors=ErrorShape(
        body=messages_error,
        schema=object_schema(type="string", error=object_schema(message="string", type="string")),
    ),
    prefix="/v1/messages/",
)
