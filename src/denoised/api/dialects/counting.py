"""What the routes that count a prompt's tokens share."""

from denoised.api.dialects.dialect import Answer, TokenisingBody
from denoised.api.dialects.fields import GenerationBody
from denoised.api.http.bodies import within
from denoised.api.schemas import object_schema
from denoised.decoding.prompt import Prompt
from denoised.serving.model import Model
from denoised.serving.request import Decide
from denoised.settings import Settings

COUNT = object_schema(input_tokens="integer")


class CountingBody(GenerationBody, TokenisingBody):
    """Mixed into the body of a generating route, this answers with the length of its prompt."""

    def answer(self, model: Model, settings: Settings) -> Answer:
        return Answer({"input_tokens": self.input_tokens(model, settings)})

    def input_tokens(self, model: Model, settings: Settings) -> int:
        return sum(map(len, self.prompts(model, settings)))

    def prompts(self, model: Model, settings: Settings) -> list[Prompt]:
        request = self.to_request()
        assert not isinstance(request, Decide)
        given = request.prompts
        too_many = settings.max_json_values + 1
        prompts = []
        for source in given.sources:
            prompts.append(model.encode(source, too_many, given.images, add_bos=given.adds_bos))
            within(settings, "max_json_values", sum(map(len, prompts)), self.param)
        return prompts
