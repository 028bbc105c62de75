"""The prompts that the base model answers. Model-written, and clear of those in held_out.py."""

import re

from recipes.starter import subjects

_SLOTS = {
    "country": subjects.COUNTRIES, "city": subjects.CITIES, "animal": subjects.ANIMALS,
    "food": subjects.FOODS, "job": subjects.JOBS, "thing": subjects.THINGS, "idea": subjects.IDEAS,
    "person": subjects.PEOPLE, "do": subjects.ACTIVITIES, "place": subjects.PLACES,
    "name": subjects.NAMES, "colour": subjects.COLOURS, "quality": subjects.QUALITIES,
    "digit": [str(digit) for digit in range(1, 10)],
}  # fmt: skip


def lines(text):
    return [each.strip() for line in text.splitlines() for each in line.split("|") if each.strip()]


BRIEF = lines("""
    What is the capital of {country}? | Name the capital city of {country}. | Where is {city}?
    What is the largest city in {country}? | What is {country} famous for? | Who was {person}?
    {city} belongs to what nation? | What dish is typical of {country}? | What borders {country}?
    What is {person} remembered for? | Where was {person} born? | When did {person} live?
    What does a {animal} eat? | Where does the {animal} live? | Is a {animal} a mammal?
    What do you call a young {animal}? | How long can a {animal} live? | Can a {animal} swim?
    Which is bigger, a {animal} or a {animal}? | What colour is a {animal}? | What is a {thing}?
    What does a {job} do? | Where does a {job} work? | What is a {thing} used for?
    What is a {thing} made of? | Who uses a {thing}? | What is the main ingredient of {food}?
    Where did {food} come from? | What goes well with {food}? | What is {idea}? | Define {idea}.
    What is the opposite of {quality}? | Give a synonym for {quality}. | What is {digit} + {digit}?
    What does the word "{quality}" mean? | What is {digit} times {digit}? | Sum up {idea} briefly.
    Use the word "{quality}" in a sentence. | Name three things found in a {place}.
    Give one fact about {country}. | Give one fact about the {animal}. | Do you like {food}?
    Hello! | Hi, my name is {name}. | Good morning, how are you? | Who are you? | Thanks a lot!
    Return JSON that describes a {animal}. | Show a small JSON record for a {job} called {name}.
""")
OPEN = lines("""
    Explain {idea}. | Explain {idea} to a child. | Why is {idea} important? | Tell me about {idea}.
    What are the benefits of {idea}? | What problems come with {idea}? | Why study {idea}?
    How is {idea} related to {idea}? | Give an example of {idea}. | I am curious about {idea}.
    How has {idea} changed the world? | What do you think of {idea}? | Where did {idea} begin?
    How can I {do}? | What is the best way to {do}? | Give me a tip to help me {do}.
    I want to {do}, but it is hard. | Why should I {do}? | My friend wants to {do}. Suggestions?
    What do I need in order to {do}? | Is it difficult to {do}? | Encourage me to {do}.
    Explain how a {thing} works. | My {thing} is broken. | How do I choose a good {thing}?
    Why would someone need a {thing}? | Compare a {thing} with a {thing}. | Advertise a {thing}.
    Describe a {animal}. | What makes the {animal} special? | Would a {animal} make a good pet?
    What is the difference between a {animal} and a {animal}? | Write a poem about a {animal}.
    How do I make {food}? | Describe the taste of {food}. | Why do people enjoy {food}?
    How do I become a {job}? | Describe a day in the life of a {job}. | Tell me about {person}.
    Why is {person} famous? | What can I see in {city}? | Tell me about {country}.
    Describe a {quality} {place}. | Write a story about a {quality} {animal}. | Tell me a joke.
    Write a haiku about a {place}. | Write an email inviting {name} to the {place}.
    Write a birthday greeting for {name}. | Suggest a name for my {colour} {animal}.
    I feel {quality} today. | Write a review of a {place}. | What happens in a {place}?
""")
LONG = lines("""
    Explain {idea} in detail. | Write a long paragraph about {country}. | Write an essay on {idea}.
    Give me step-by-step instructions to {do}. | List five ways to {do}, and explain each.
    Write a long story about {name} and a {animal}. | Give a full recipe for {food}.
    Describe the life of {person} at length. | Write a detailed guide to {city}.
""")
CODE = lines("""
    Write a Python class for a {thing}. | Write a Python function that sorts a list of {animal}s.
    Write a JavaScript function that greets {name}. | Show an SQL query that finds each {job}.
    Write a Python loop that prints {digit} lines. | Write a small HTML page about {food}.
    Write a function that multiplies a number by {digit}. | Show a shell script that prints {city}.
    Return a nested JSON document about {country}. | Give a JSON list of {digit} kinds of {food}.
""")
SYSTEM = lines("""
    You are a helpful assistant. | You are a friendly tutor. | Answer briefly.
    Be polite and clear. | You are a {job}. | You are an expert on {idea}. | Your name is {name}.
    Reply in one sentence.
""")


def fill(templates, rng):
    return re.sub(r"\{(\w+)\}", lambda slot: rng.choice(_SLOTS[slot[1]]), rng.choice(templates))


def message(role, content):
    return {"role": role, "content": content}


def opening(templates, rng):
    system = [message("system", fill(SYSTEM, rng))] if rng.random() < 0.12 else []
    return [*system, message("user", fill(templates, rng))]
