"""Guesses that a reply goes on as its prediction does, or as the prompt or the reply once did."""

from bisect import bisect_right
from dataclasses import dataclass

import numpy as np

from denoised.decoding.block.sequence import TokenSequence
from denoised.decoding.speculative.lengths import AcceptanceRate
from denoised.steps.arrays import Floats, Ints

_NO_TOKEN = -1
_LONGEST_MATCH = 24  # that is followed back
_MOST_PLACES = 4096  # of those where the last token stands, the latest are looked at
_NEAR = range(-8, 64)  # from where a copy broke off: an insertion, or a deletion of a few lines
_BONUS = 2  # in matched tokens, for a place that is near and for one in the prediction
_COPYING = 6  # a match of this strength is a copy, whose place is remembered
# The chance that a guess holds, by the strength of its match. Each reply then measures its own.
_STRENGTHS = 2, 3, 4, 6, 10, 18
_USUAL_RATES = 0.12, 0.3, 0.45, 0.65, 0.8, 0.9, 0.96
_MEMORY = 0.97  # a rate is recorded for each token, and not for each round


@dataclass(frozen=True, kw_only=True)
class Match:
    place: int  # in the text, of the first token that it guesses
    strength: int  # the tokens before it that equal the reply's last, and any bonus
    tokens: Ints
    chances: Floats  # for each token, that it and all before it hold


class Matches:
    def __init__(self, sequence: TokenSequence) -> None:
        self._reply = sequence.reply
        prediction = sequence.task.prediction
        # One array holds the prediction, a gap that matches nothing, the prompt and the reply.
        self._text = np.concatenate([prediction, [_NO_TOKEN], sequence.tokens_from(0)])
        self._text = self._text.astype(np.int32)
        self._read = len(self._reply.tokens)
        self._was_accepted = np.zeros(len(prediction), np.bool_)
        self._broke_off = 0 if len(prediction) else None  # the place where the last copy ended
        self._written_since = 0
        self._rates = [AcceptanceRate(rate, _MEMORY) for rate in _USUAL_RATES]

    def best(self, most: int) -> Match | None:
        new = np.array(self._reply.tokens[self._read :], np.int32)
        self._read += len(new)
        self._text = np.concatenate([self._text, new])
        places, strengths = self._places()
        if not len(places):
            return None
        strongest = places[strengths == strengths.max()]
        aim = len(self._text) if self._broke_off is None else self._broke_off
        place = int(strongest[np.abs(strongest - aim).argmin()])
        strength = int(strengths.max())
        is_predicted = place < len(self._was_accepted)
        source = self._text[place : len(self._was_accepted) if is_predicted else None][:most]
        # A match that runs into the reply's end is a repetition, which is guessed to go on.
        tokens = source if is_predicted else np.resize(source, most)
        rates = [self._rate(strength + ahead).value for ahead in range(len(tokens))]
        chances = np.cumprod(rates, dtype=np.float32)
        return Match(place=place, strength=strength, tokens=tokens, chances=chances)

    def record(self, match: Match | None, written: list[int]) -> None:
        """Learns from what was written, whether or not the match was the draft."""
        held = 0
        if match:
            for guess, token in zip(match.tokens.tolist(), written, strict=False):
                self._rate(match.strength + held).record(tried=1, accepted=int(guess == token))
                if guess != token:
                    break
                held += 1
            self._was_accepted[match.place : match.place + held] = True
            self._reply.accepted_prediction = int(self._was_accepted.sum())
        if match and held and match.strength + held >= _COPYING:
            self._broke_off = match.place + held
            self._written_since = len(written) - held
        else:
            self._written_since += len(written)

    def _places(self) -> tuple[Ints, Ints]:
        """Returns the places that the reply may go on from, and the strength of each."""
        text = self._text
        places = np.flatnonzero(text[:-1] == text[-1])[-_MOST_PLACES:] + 1
        if self._broke_off is not None and self._written_since < 2:
            # The copy may go on after a token that replaced another.
            places = np.append(places, min(self._broke_off + self._written_since, len(text) - 1))
        places = places[text[places] != _NO_TOKEN]
        strengths = np.zeros(len(places), np.int32)
        matching = np.arange(len(places))
        for back in range(1, _LONGEST_MATCH + 1):
            matching = matching[places[matching] >= back]
            if not len(matching):
                break
            matching = matching[text[places[matching] - back] == text[-back]]
            strengths[matching] = back
        strengths[places < len(self._was_accepted)] += _BONUS
        if self._broke_off is not None:
            distances = places - self._broke_off
            strengths[(distances >= _NEAR.start) & (distances < _NEAR.stop)] += _BONUS
        return places.astype(np.int32), strengths

    def _rate(self, strength: int) -> AcceptanceRate:
        return self._rates[bisect_right(_STRENGTHS, strength)]
