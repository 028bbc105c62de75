import json

import pytest
from typesafe_sdk import SystemOneResponse

from denoised.decoding.reply import OptionScores
from denoised.serving.events import Answered
from tests.api.writing import USAGE, whole, writer_for

QUESTIONS = {
    "pet": {"type": "choice", "criteria": {"dog": "It barks", "cat": "It purrs"}},
    "urgent": {"type": "noul"},
    "mood": {"type": "score", "criteria": ["sad", "calm", "glad"]},
}


def answered(*probabilities):
    scores = OptionScores(probabilities=list(probabilities), label_mass=0.5, best_is_label=True)
    return Answered(scores)


def test_each_kind_of_question_gets_its_answer():
    writer = writer_for("/v1/systemone", state="Hi", questions=QUESTIONS)
    # The model is shown a choice's options in the order of their names.
    events = [answered(0.75, 0.25), answered(0.9, 0.1), answered(0.0, 0.5, 0.5), USAGE]
    reply = whole(writer, events)
    response = SystemOneResponse.model_validate_json(json.dumps(reply))
    pet, urgent, mood = (response.answers[name] for name in QUESTIONS)
    assert (pet.choice, pet.confidence) == ("cat", pytest.approx(0.5))
    assert list(pet.probabilities.items()) == [("dog", 0.25), ("cat", 0.75)]
    assert (urgent.noul, mood.score) == (0.9, 1.5)
    assert list(mood.legend.values()) == ["sad", "calm", "glad"]
    assert response.usage.input_tokens == 10
    assert reply["diagnostics"]["pet"] == {"label_mass": 0.5, "argmax_is_label": True}
