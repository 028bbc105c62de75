"""What the routes that count a prompt's tokens share."""

from denoised.api.dialects.dialect import Answer, TokenisingBody
from denoised.api.dialects.fields import GenerationBody
from denoised.api.http.bodies import within
from denoised.api.schemas import object_schema
from denoised.serving.model import Model
from denoised.serving.request import Decide
from denoised.settings import Settings

COUNT = object_schema(input_tokens="integer")


class CountingBody(GenerationBody, TokenisingBody):
    """Mixed into the body of a generating route, this answers with the length of its prompt."""

    def answer(self, model: Model, settings: Settings) -> Answer:
        too_many = settings.max_json_values + 1
        request = self.to_request()
        assert not isinstance(request, Decide)
        prompts = request.prompts
        count = len(model.encode(prompts.sources[0], too_many, prompts.images))
        within(settings, "max_json_values", count, self.param)
        return Answer({"input_tokens": count})
