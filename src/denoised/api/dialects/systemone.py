"""POST /v1/systemone: typed questions about a state, answered with probabilities."""

import json
import time
import uuid
from typing import Annotated, Any, Literal

from pydantic import Field

from denoised.api.dialects.content import NEEDS_PROJECTOR
from denoised.api.dialects.dialect import Dialect, GeneratingRoute
from denoised.api.dialects.fields import RequestBody
from denoised.api.dialects.messages import Variables
from denoised.api.dialects.writer import WholeWriter
from denoised.api.http.bodies import Items, RequestModel, validated
from denoised.api.images import ImageCollector
from denoised.api.schemas import Json, object_schema
from denoised.chat.decisions import MOST_OPTIONS, Decision, Question
from denoised.decoding.reply import OptionScores
from denoised.errors import InvalidRequest
from denoised.serving.events import Answered, Event, Usage
from denoised.serving.request import Decide
from denoised.serving.resolved import ResolvedDecision
from denoised.settings.decoding import DecodingOptions

_LEVELS = range(2, 11)
_SIDES = {"yes": "true", "no": "false"}


class QuestionFields(RequestModel):
    type: Literal["choice", "noul", "score"]
    instructions: Any = ""
    criteria: Any = None
    """For a choice, each option's name and description. For a noul, descriptions of `true` and
    `false`. For a score, its levels from the lowest up."""

    def to_question(self) -> Question:
        options = {name: _as_text(meaning) for name, meaning in self._options().items()}
        return Question(self.type, _as_text(self.instructions), options)

    def _options(self) -> dict[str, Any]:
        given = self.criteria
        if self.type == "score":
            if not isinstance(given, list) or len(given) not in _LEVELS or None in given:
                raise ValueError(f"a score takes a list of {_LEVELS[0]} to {_LEVELS[-1]} levels")
            return {str(index): level for index, level in enumerate(given)}
        if self.type == "noul":
            given = given or {}
            if not isinstance(given, dict) or given.keys() - _SIDES.values():
                raise ValueError("a noul takes an object with `true` and `false`, or nothing")
            return {name: given.get(key) for name, key in _SIDES.items()}
        if not isinstance(given, dict) or not 0 < len(given) <= MOST_OPTIONS:
            raise ValueError(f"a choice takes an object with 1 to {MOST_OPTIONS} options")
        # Models favour some positions in a list, so the client's order must not reach the prompt.
        return dict(sorted(given.items()))


class DecisionBody(RequestBody):
    state: Any
    """What the questions are about: a text, or any JSON."""
    questions: Annotated[dict[str, Any], Field(min_length=1)]
    """By an id of your choice, each with a `type`, `instructions` and `criteria`."""
    instructions: Any = ""
    """The system message."""
    joint: bool = False
    """Ask all questions in one prompt. It takes fewer steps, and they can sway each other."""
    seed: Annotated[int | None, Field(ge=-1, lt=1 << 64)] = None
    """Canvas models: another seed gives other noise."""
    cache_prompt: bool | None = None
    chat_template_kwargs: Variables = Field(default_factory=dict)
    images: Items[str] = Field(default_factory=list)
    """Images that belong to the state, as data URLs."""

    @classmethod
    def take_images(cls, data: dict[str, Any], collector: ImageCollector) -> None:
        collector.take_list(data.pop("images", None) or [], "images")

    def to_request(self) -> Decide:
        if self.images:
            raise InvalidRequest(f"images: {NEEDS_PROJECTOR}", param="images")
        questions = [
            _question(index, name, fields)
            for index, (name, fields) in enumerate(self.questions.items())
        ]
        state = _as_text(self.state)
        return Decide(
            decision=Decision(
                state=state,
                questions=questions,
                instructions=_as_text(self.instructions),
                joint=self.joint,
                images=self._images,
                variables=self.chat_template_kwargs,
            ),
            options=DecodingOptions(seed=self.seed, cache_prompt=self.cache_prompt),
            cache_salt=self.cache_salt,
            timeout=self.request_timeout or None,
        )


def _question(index: int, name: str, fields: Any) -> Question:
    # An error's message is logged, so only its detail may have the question's id.
    detail = f"see the question {name[:80]!r}"
    param = f"questions[{index}].criteria"
    try:
        return validated(QuestionFields, fields, "questions", index).to_question()
    except ValueError as error:
        raise InvalidRequest(f"{param}: {error}", param=param, detail=detail) from None
    except InvalidRequest as error:
        raise InvalidRequest(error.message, param=error.param, detail=detail) from None


def _as_text(value: Any) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    return json.dumps(value, ensure_ascii=False)


class DecisionWriter(WholeWriter):
    def __init__(self, body: DecisionBody, request: ResolvedDecision, model: str) -> None:
        self._given = body.questions
        self._questions = request.decision.questions
        self._model = model

    def whole(self, events: list[Event]) -> Json:
        all_scores = [event.scores for event in events if isinstance(event, Answered)]
        usage = next(event for event in events if isinstance(event, Usage))
        answers = {}
        diagnostics = {}
        for name, question, scores in zip(self._given, self._questions, all_scores, strict=True):
            answers[name] = _answer(question, self._given[name].get("criteria"), scores)
            diagnostics[name] = {
                "label_mass": scores.label_mass,
                "argmax_is_label": scores.best_is_label,
            }
        return {
            "id": f"decision-{uuid.uuid4().hex}",
            "object": "structured_decision",
            "created": int(time.time()),
            "model": self._model,
            "answers": answers,
            "diagnostics": diagnostics,
            "usage": {
                "input_tokens": usage.prompt_tokens,
                "output_tokens": 0,
                "cached_tokens": usage.cached_tokens,
                "steps": usage.steps,
            },
        }


def _answer(question: Question, criteria: Any, scores: OptionScores) -> Json:
    chances = dict(zip(question.options, scores.probabilities, strict=True))
    answer: Json = {"type": question.kind}
    if question.kind == "choice":
        answer["choice"] = max(chances, key=chances.__getitem__)
        chances = {name: chances[name] for name in criteria}  # back in the client's order
    elif question.kind == "noul":
        answer["noul"] = chances["yes"]
    else:
        answer["score"] = sum(int(level) * chance for level, chance in chances.items())
        answer["legend"] = dict(zip(chances, criteria, strict=True))
    confidence = _confidence(question.kind, scores.probabilities)
    return answer | {"probabilities": chances, "confidence": confidence}


def _confidence(kind: str, chances: list[float]) -> float:
    """TypeSafe's measures: 1 for certainty, and 0 where all options are equally likely."""
    count = len(chances)
    highest = max(chances)
    if count == 1:
        return 1.0
    if kind != "score":
        above_even = (count * highest - 1) / (count - 1)
        return min(max(above_even, 0.0), 1.0)
    likeliest = chances.index(highest)
    spread = sum(chance * abs(level - likeliest) for level, chance in enumerate(chances))
    even_spread = sum(abs(level - (count - 1) / 2) for level in range(count)) / count
    return max(1 - spread / even_spread, 0.0)


SYSTEM_ONE = Dialect(
    routes=[
        GeneratingRoute(
            paths=["/v1/systemone"],
            summary="Probabilities for typed questions",
            reply=object_schema(answers="object", usage="object"),
            body=DecisionBody,
            writer=DecisionWriter,
        )
    ]
)
