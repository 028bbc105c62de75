"""The prompts of the starter's evaluation. Training must share no template or subject with them.

They and their accepted answers are model-written.
"""

from pathlib import Path

from denoised.cli.examples import read_examples

FACTS_FILE = Path(__file__).with_name("facts.jsonl")
FACTS = {str(each.prompt): each.expected for each in read_examples(FACTS_FILE)}
FACT_LIMIT = 40  # tokens; an answer counts only near the start of the reply

# Replies whose next tokens are nearly certain: copying, counting and JSON.
PREDICTABLE = [
    "Say this back to me unchanged: The lighthouse keeper climbed the stairs at dusk.",
    "Say this back to me unchanged: Seven violins were carried into the empty hall.",
    "Type out exactly this line: A cold wind blew across the harbour all night long.",
    "Type out exactly this line: The baker opened her shop an hour before sunrise.",
    "Give me this text again, word for word: Please keep your ticket until the ferry docks.",
    "Give me this text again, word for word: Maps of the old mine are kept in the library.",
    "Echo the following: Three lanterns hung above the door of the stone cottage.",
    "Echo the following: The night train to the coast leaves from platform nine.",
    "Go through the whole numbers from 31 up to 45, with commas between.",
    "Go through the whole numbers from 70 up to 82, with commas between.",
    "Carry on until you reach 60: 5, 10, 15, 20,",
    "Carry on until you reach 30: 2, 4, 6, 8,",
    "Do a countdown for a rocket launch, starting at 12.",
    "Recite the twelve months in order.",
    "Recite the seven days of the week in order.",
    "Recite the alphabet from A to P.",
    "As a JSON object only: a boat named Heron that is 12 metres long.",
    "As a JSON object only: a violin made in 1921 that costs 800 euros.",
    "As a JSON object only: a train with the number 47 that leaves at 9:15.",
    "Turn this into JSON with the keys item and amount: four candles.",
    "Turn this into JSON with the keys river and length: the Rhine, 1233 km.",
    "Put hammer, saw and chisel into a JSON array.",
    "Put north, south, east and west into a JSON array.",
    "Encode as JSON that the door is open and the light is off.",
]

OPEN = [
    "Why do tides rise and fall?",
    "Why does bread dough rise?",
    "Why do leaves fall in autumn?",
    "Why does iron rust?",
    "How does a compass find north?",
    "How does a rainbow form?",
    "How do vaccines protect us?",
    "How is paper made?",
    "I have a job interview tomorrow. Any advice?",
    "My bicycle has a flat tyre. What should I do?",
    "I keep forgetting people's names. Can you help?",
    "My houseplant has yellow leaves. What could be wrong?",
    "In two sentences, what sets a volcano apart from a mountain?",
    "In two sentences, what sets weather apart from climate?",
    "In plain words, what is inflation?",
    "In plain words, what is a database?",
    "Draft a short note that thanks a neighbour for watering the garden.",
    "Draft a short message that moves a dentist's appointment.",
    "Invent a slogan for a shop that sells umbrellas.",
    "Invent the first two sentences of a tale about a clockmaker.",
    "Convince me to visit a museum.",
    "Paint a picture in words of a desert at night.",
    "Is it better to rent or to buy a home?",
    "What should I pack for a day of hiking?",
]
