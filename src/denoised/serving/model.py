"""The HTTP process's half of the model: its header, template and tokeniser."""

from denoised.chat.syntax import syntax_of
from denoised.chat.template import PLAIN_TEMPLATE, ChatTemplate
from denoised.chat.tokenizer import Tokenizer
from denoised.errors import InvalidRequest
from denoised.models.description import Description
from denoised.serving.request import Chat, Prompt
from denoised.settings import Settings
from denoised.settings.text_files import read_text


class Model:
    def __init__(self, description: Description, settings: Settings) -> None:
        self.description = description
        self.name = description.name
        vocabulary = description.load_vocabulary()
        self.traits = description.traits(vocabulary, settings.mask_token, settings.shift_logits)
        self.template = ChatTemplate(
            _template_source(description, settings),
            bos=vocabulary.spelling(vocabulary.bos),
            eos=vocabulary.spelling(vocabulary.eos),
        )
        self.tokenizer = Tokenizer(vocabulary, self.template.source)
        self.syntax = description.family.syntax or syntax_of(self.template.source)

    def render(self, chat: Chat) -> str:
        """Markers in the user's text are still disguised in the result."""
        return self.template.render(self.tokenizer.markers.disguise(chat.messages))

    def encode(self, prompt: Prompt, at_most: int) -> list[int]:
        text = self.render(prompt) if isinstance(prompt, Chat) else prompt
        if tokens := self.tokenizer.encode(text, at_most=at_most):
            return tokens
        if (bos := self.tokenizer.vocabulary.bos) is None:
            raise InvalidRequest("prompt: this model cannot start from nothing", param="prompt")
        return [bos]


def _template_source(description: Description, settings: Settings) -> str:
    if not settings.chat_template:
        return PLAIN_TEMPLATE
    if settings.chat_template_file:
        return read_text(settings.chat_template_file, "--chat-template-file")
    return description.chat_template or PLAIN_TEMPLATE
