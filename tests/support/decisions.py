"""Decisions whose answers follow from their states. They are model-written."""

# For each question: its instructions, and a state for each option.
CHOICES = {
    "Which kind of thing is this about?": {
        "animal": "The brown dog barked at the cat and chased it around the yard.",
        "food": "We had pizza and pasta for dinner, and then a slice of cake.",
        "weather": "Heavy rain and strong wind are expected tomorrow, with a thunderstorm.",
    },
    "Which colour is the car?": {
        "blue": "Anna bought a blue car last week.",
        "green": "Anna bought a green car last week.",
        "red": "Anna bought a red car last week.",
    },
    "In which city does Tom live?": {
        "London": "Tom lives in London, near the river.",
        "Paris": "Tom lives in Paris, near the river.",
        "Tokyo": "Tom lives in Tokyo, near the river.",
    },
    "Is the review positive or negative?": {
        "negative": "Review: This film was terrible and boring. I hated it.",
        "positive": "Review: This film was wonderful and moving. I loved it.",
    },
    "Which team should handle this?": {
        "billing": "I was charged twice on my invoice, please refund my payment.",
        "shipping": "My parcel has not been delivered, where is the package?",
        "technical": "The app crashes with an error when I open it, there is a bug.",
    },
}
