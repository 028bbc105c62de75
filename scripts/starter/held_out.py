"""The prompts of the starter's evaluation. Training must share no template or subject with them.

They and their accepted answers are model-written.
"""

# Each question, and a pattern that a right answer holds and the question does not.
FACTS = {
    "Which planet is known for its rings?": "saturn",
    "Which planet do we live on?": "earth",
    "Which planet is nearest to the Sun?": "mercury",
    "Tell me which planet is nicknamed the red one.": "mars",
    "The Earth has one natural satellite. What do we call it?": "moon",
    "Our solar system lies in a galaxy. Give its name.": "milky way",
    "Which force pulls a dropped stone to the ground?": "gravit",
    "Which gas do people need to breathe in to live?": "oxygen",
    "Which gas do plants take from the air?": "carbon dioxide|co2",
    "Write the chemical formula of water.": "h2o|h₂o",
    "Which metal has the symbol Fe?": "iron",
    "Which metal has the symbol Au?": "gold",
    "When water freezes, what does it become?": r"\bice\b",
    "At how many degrees Celsius does water boil?": "100|hundred",
    "Which organ pumps blood around the body?": "heart",
    "Which organs fill with air when we breathe?": "lung",
    "Which organ sits inside the skull?": "brain",
    "Which molecule carries our genes?": "dna",
    "Which green pigment lets leaves use sunlight?": "chlorophyll",
    "By which process do plants make food from light?": "photosynthesis",
    "Who is the author of Romeo and Juliet?": "shakespeare",
    "Who is the author of Pride and Prejudice?": "austen",
    "Who created the detective Sherlock Holmes?": "doyle",
    "The Harry Potter books are by whom?": "rowling",
    "The Mona Lisa is the work of which painter?": "leonardo|vinci",
    "The Starry Night is the work of which painter?": "gogh",
    "Which physicist came up with relativity?": "einstein",
    "Which naturalist proposed natural selection?": "darwin",
    "Who first walked on the Moon?": "armstrong",
    "Who was the first president of the United States?": "washington",
    "Who is credited with inventing the telephone?": r"\bbell\b",
    "In which year did the Second World War end?": "1945",
    "Which ship sank in 1912 after hitting an iceberg?": "titanic",
    "The pyramids of Giza stand in which country?": "egypt",
    "The Taj Mahal stands in which country?": "india",
    "Mount Fuji stands in which country?": "japan",
    "The Colosseum stands in which city?": r"\brome\b",
    "The Statue of Liberty stands in which city?": "new york",
    "Big Ben rings in which city?": "london",
    "No mountain is higher than this one. Which is it?": "everest",
    "No ocean is larger than this one. Which is it?": "pacific",
    "The Sahara lies on which continent?": "africa",
    "Which river flows through Cairo?": "nile",
    "Which language do most people in Brazil speak?": "portuguese",
    "Which language do most people in Mexico speak?": "spanish",
    "Which money is used in Japan?": r"\byen\b",
    "Which day follows Friday?": "saturday",
    "Which month opens the year?": "january",
    "Which season follows winter?": "spring",
    "An hour has how many minutes?": "60|sixty",
    "A week has how many days?": r"\b7\b|seven",
    "A triangle has how many sides?": r"\b3\b|three",
    "A chessboard has how many squares?": "64|sixty-four",
    "Which instrument has 88 black and white keys?": "piano",
    "In which sport is Wimbledon held?": "tennis",
    "Wine is made from which fruit?": "grape",
    "Chocolate is made from which bean?": "cocoa|cacao",
    "Which tool measures temperature?": "thermometer",
    "Spell out the abbreviation CPU.": "central processing",
    "Which company makes the iPhone?": "apple",
}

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

# About 400 tokens of conversation that help with none of the questions.
_EARLIER = [
    (
        "We are planning a picnic for the whole street. Where do we begin?",
        "Begin by agreeing on a date, and on a second one in case of rain. Then ask each household "
        "how many people will come and whether anyone cannot eat certain foods. Once you know the "
        "numbers, choose a place with some shade, and ask whether you need a permit to use it.",
    ),
    (
        "About forty people said yes. How should we share out the food?",
        "Put up a list with a line for each kind of dish, so that you do not end up with twenty "
        "salads and no bread. Ask a few households for main dishes, a few for sides, and a few for "
        "something sweet. Those who would rather not cook can bring drinks, plates or napkins.",
    ),
    (
        "There will be a lot of children. How do we keep them busy?",
        "Simple games work best, because they need little equipment and anyone can join in. Try a "
        "sack race, a tug of war and a treasure hunt with easy clues. Keep a quiet corner with "
        "chalk and crayons for the smallest ones, and have one adult watch each activity.",
    ),
    (
        "What do people usually forget to bring?",
        "Rubbish bags, a sharp knife, a bottle opener and something to sit on are the usual ones. "
        "A small first aid kit is wise too, and so is sun cream. It also helps to bring more "
        "drinking cups than you think you need, and a marker so that people can label theirs.",
    ),
    (
        "And how do we handle the tidying up afterwards?",
        "Name a finishing time in the invitation, and ask for four or five helpers beforehand, so "
        "that the work does not fall on whoever stays longest. Sort the rubbish as you go, walk "
        "over the grass once at the end, and post a list of anything that was left behind.",
    ),
]
CONVERSATION = [
    {"role": role, "content": text}
    for turn in _EARLIER
    for role, text in zip(("user", "assistant"), turn, strict=True)
]
