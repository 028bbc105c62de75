"""The loss of a few lessons: each masked slot's true token, and certainty where it is right."""

from collections import defaultdict

import torch
from torch.nn import functional as F

THRESHOLD = 0.9  # the server's default
_CONFIDENT = 0.4
# A slot seldom settles early unless those before it are right.
_AFTER_RIGHT, _AFTER_WRONG, _PADDING = 0.95, 0.5, 0.3


def run(network, batch):
    """The hidden state of each lesson's new rows, all in one pass."""
    parts = [(tokens, attend) for each in batch for tokens, attend in [each.take_rows()] if tokens]
    sizes = [len(tokens) for tokens, _ in parts]

    def attend(layer, *qkv):
        pieces = zip(parts, *(x.split(sizes) for x in qkv), strict=True)
        return torch.cat([own(layer, q, k, v) for (_, own), q, k, v in pieces])

    return network(torch.tensor([token for tokens, _ in parts for token in tokens]), attend)


class Objective:
    def __init__(self, network):
        self._network = network
        self.rights = defaultdict(list)  # by kind of lesson and distance, for the log

    def loss(self, batch, certainty):
        """First the planned steps, then those that the model's own order leads to."""
        planned = [(each, step, 0) for each in batch for step in each.steps]
        total, confidences = self._score(batch, planned, certainty)
        done = [(len(each.tokens), len(each.steps)) for each in batch]
        for (each, step, _), confidence in zip(planned, confidences, strict=True):
            if settled := _out_of_order(step, confidence, each.lesson.last):
                each.follow(step, settled)
        followed = [
            (each, step, rows)
            for each, (rows, steps) in zip(batch, done, strict=True)
            for step in each.steps[steps:]
        ]
        return total + self._score(batch, followed, certainty)[0] if followed else total

    def _score(self, batch, steps, certainty):
        offsets, count = {}, 0
        for each, _, first_row in steps:
            if each not in offsets:
                offsets[each] = count - first_row
                count += len(each.tokens) - first_row
        slots = [(each, slot) for each, step, _ in steps for slot in step.slots]
        hidden = run(self._network, batch)[[offsets[each] + slot.row for each, slot in slots]]
        truth = torch.tensor([each.lesson.tokens[slot.position] for each, slot in slots])
        log_odds = F.log_softmax(self._network.logits(hidden), 1)
        top, best = log_odds.detach().max(1)
        confidence, right = top.exp(), best == truth
        weights = self._weights(slots, right.tolist())
        weights *= 1 + certainty * (right & (confidence > _CONFIDENT))
        losses = F.nll_loss(log_odds, truth, reduction="none")
        return weights @ losses, confidence.split([len(step.slots) for _, step, _ in steps])

    def _weights(self, slots, rights):
        weights, reach = [], 1.0
        for (each, slot), right in zip(slots, rights, strict=True):
            reach = 1.0 if slot.distance == 1 else reach
            padding = each.lesson.last < slot.position
            weights.append(reach * (_PADDING if padding else 1))
            reach *= _AFTER_RIGHT if right else _AFTER_WRONG
            if not padding:
                self.rights[each.lesson.kind, slot.distance].append(right)
        return torch.tensor(weights)


def _out_of_order(step, confidence, last):
    """What the server would settle in this step, if that leaves a gap."""
    sure = confidence >= min(THRESHOLD, confidence.max())
    settled = [slot.position for slot, is_sure in zip(step.slots, sure, strict=True) if is_sure]
    first_open = step.slots[0].position + int(sure.cumprod(0).sum())
    return settled if first_open < settled[-1] and first_open <= last else []
