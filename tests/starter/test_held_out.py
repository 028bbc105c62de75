import random
import re

from denoised.cli.eval.grading import is_right
from recipes.starter import drills, held_out, prompts, subjects

HELD_OUT = [*held_out.FACTS, *held_out.PREDICTABLE, *held_out.OPEN]


def runs(text, length=4):
    words = re.findall(r"[a-z]+", text.lower())
    return {" ".join(words[i : i + length]) for i in range(len(words) - length + 1)}


def training_prompts():
    rng = random.Random(0)
    templates = prompts.BRIEF + prompts.OPEN + prompts.LONG + prompts.CODE + prompts.SYSTEM
    sentences = ["Its words come from the answers."]
    yield from (prompts.fill([template], rng) for template in templates * 20)
    yield from (drills.draw(rng, sentences)[0]["content"] for _ in range(2000))


def test_no_four_words_of_the_evaluation_are_in_a_training_prompt():
    trained = set().union(*map(runs, training_prompts()))
    assert not trained & set().union(*map(runs, HELD_OUT))


def test_no_factual_answer_of_the_evaluation_is_a_training_subject():
    listed = [each for name, items in vars(subjects).items() if name.isupper() for each in items]
    answers = [each for expected in held_out.FACTS.values() for each in expected]
    assert len(listed) > 400
    assert not [each for each in listed if is_right(each, answers, "contains")]
