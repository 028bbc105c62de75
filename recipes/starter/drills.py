"""Copying, counting and JSON. Each question comes with an answer, whose start can begin a reply."""

import json

from recipes.starter import subjects
from recipes.starter.prompts import lines, message

_COPY = lines("""
    Repeat after me: {} | Copy this sentence: {} | Please repeat: {} | Reproduce it verbatim: {}
    Write down what I say: {} | Output the same words: {} | Read that aloud to me: {}
    Print this without changes: {} | Quote me precisely: {} | Reply with just these words: {}
    Could you restate it as it is? {} | Send my message back: {} | {} Repeat that once more.
""")
_COUNT = lines("""
    Count from {0} to {1}. | List the numbers between {0} and {1}. | Write every number {0} to {1}.
    Start at {0} and count to {1}. | Print all integers from {0} through {1}, comma separated.
    Give me {0} up to {1}, one after another. | Can you number off from {0} until {1}?
""")
_COUNT_DOWN = lines("""
    Count down from {0} to {1}. | Count backwards from {0} until {1}. | List {0} down to {1}.
""")
_CONTINUE = lines("""
    Continue up to {1}: {0} | Extend this series as far as {1}: {0} | {0} Keep going to {1}.
    Finish the sequence, and stop at {1}: {0} | What comes next, through {1}? {0}
""")
_OBJECT = lines("""
    Write JSON for {0}. | Convert to JSON: {0}. | Reply in JSON. Describe {0}. | JSON, please: {0}.
    Make a JSON record of {0}. | Format {0} as JSON. | Using the fields {1}, give JSON for {0}.
    Extract {1} in JSON from: {0}. | Represent in JSON {0}. | Serialise {0} to a JSON dictionary.
""")
_ARRAY = lines("""
    Make a JSON list of {}. | Write these as a JSON list: {}. | Return {} in JSON array form.
    I need an array in JSON holding {}. | Convert {} to a list in JSON.
""")
_LIST = lines("List these with commas: {}. | Name them one by one: {}. | Read out the list {}.")
_WORDS = [
    subjects.ANIMALS, subjects.FOODS, subjects.JOBS, subjects.THINGS, subjects.COUNTRIES,
    subjects.CITIES, subjects.NAMES, subjects.PLACES, subjects.COLOURS, subjects.QUALITIES,
]  # fmt: skip
_NUMBERS = {
    "age": "aged {}", "price": "priced at {} dollars", "weight": "weighing {} kg",
    "height": "standing {} cm tall", "count": "with a count of {}", "id": "whose id is {}",
    "score": "that scored {}", "size": "of size {}", "rating": "rated {}", "floor": "on floor {}",
}  # fmt: skip
_TEXTS = {
    "name": ("called {}", subjects.NAMES), "city": ("based in {}", subjects.CITIES),
    "color": ("whose color is {}", subjects.COLOURS), "owner": ("owned by {}", subjects.NAMES),
    "country": ("from {}", subjects.COUNTRIES), "place": ("seen at the {}", subjects.PLACES),
    "likes": ("that likes {}", subjects.FOODS), "mood": ("that seems {}", subjects.QUALITIES),
}  # fmt: skip


def draw(rng, sentences):
    (kind,) = rng.choices([_copy, _count, _series, _object, _array], [44, 17, 8, 22, 9])
    question, answer = kind(rng, sentences)
    return [message("user", question), message("assistant", answer)]


def _copy(rng, sentences):
    words = rng.choice(sentences).split()
    # Strange words cannot be guessed, so they must be looked up.
    for at in rng.sample(range(1, len(words) - 1), rng.randint(0, len(words) // 2)):
        words[at] = rng.choice(rng.choice(sentences).split()[1:-1])
    return rng.choice(_COPY).format(" ".join(words)), " ".join(words)


def _joined(items):
    return ", ".join(map(str, items))


def _spoken(items):
    return f"{_joined(items[:-1])} and {items[-1]}"


def _count(rng, _):
    low = rng.choice([1, rng.randint(0, 20), rng.randint(10, 90), rng.randint(10, 130)])
    numbers, templates = range(low, low + rng.randint(5, 16)), _COUNT
    if rng.random() < 0.25:
        numbers, templates = numbers[::-1], _COUNT_DOWN
    return rng.choice(templates).format(numbers[0], numbers[-1]), _joined(numbers)


def _series(rng, _):
    stride, shown = rng.choice([1, 1, 3, 4, 10, 10, 11, 20, 25, 50, 100]), rng.randint(3, 5)
    numbers = range(stride * rng.randint(1, 4), stride * rng.randint(12, 17), stride)
    question = rng.choice(_CONTINUE).format(_joined(numbers[:shown]) + ",", numbers[-1])
    return question, _joined(numbers[shown:])


def _object(rng, _):
    noun = rng.choice(rng.choice(_WORDS[:4]))
    record, phrases = {"type": noun}, []
    for key in rng.sample([*_NUMBERS, *_TEXTS], rng.randint(1, 3)):
        phrase, values = _TEXTS.get(key) or (_NUMBERS[key], range(2, rng.choice([20, 100, 3000])))
        record[key] = rng.choice(values)
        phrases.append(phrase.format(record[key]))
    described = f"a {noun} {rng.choice([' ', ', ', ' and ']).join(phrases)}"
    return rng.choice(_OBJECT).format(described, _spoken(list(record))), json.dumps(record)


def _array(rng, _):
    items = rng.sample(rng.choice(_WORDS), rng.randint(3, 7))
    if rng.random() < 0.25:
        return rng.choice(_LIST).format(_spoken(items)), _joined(items)
    return rng.choice(_ARRAY).format(_spoken(items)), json.dumps(items)
