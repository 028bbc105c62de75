"""Block diffusion: denoises one block after another."""

from denoised.decoding.block.denoiser import Denoiser
from denoised.decoding.block.parameters import BlockParameters
from denoised.decoding.block.sampler import Sampler
from denoised.decoding.block.sequence import TokenSequence
from denoised.decoding.decoder import Setup
from denoised.decoding.reply import Preview
from denoised.decoding.task import GenerateTask
from denoised.steps.arrays import rounded_down
from denoised.steps.segment import Steps

_THRESHOLD_WITHOUT_EDITS = 0.95


class BlockDecoder:
    def __init__(self, task: GenerateTask[BlockParameters], setup: Setup) -> None:
        parameters = task.parameters
        if setup.matcher and parameters.edits:  # a grammar needs tokens that stay as they are
            parameters = _without_edits(parameters)
        self._block_length = parameters.block_length
        self._sequence = TokenSequence(task, setup)
        self.reply = self._sequence.reply
        self._denoiser = Denoiser(self._sequence, Sampler(task, self.reply), parameters)

    def steps(self) -> Steps:
        self._sequence.write_forced()
        while not self.reply.finish:
            start = rounded_down(len(self._sequence), self._block_length)
            yield from self._sequence.prefill(start, spare=self._block_length)
            yield from self._denoiser.denoise(start)
            self.reply.blocks += 1
            self._sequence.write_forced()

    def preview(self) -> Preview:
        return self._denoiser.preview()


def _without_edits(parameters: BlockParameters) -> BlockParameters:
    """A token that cannot be corrected later must be surer when it is written."""
    threshold = parameters.confidence_threshold
    if threshold:
        threshold = max(threshold, _THRESHOLD_WITHOUT_EDITS)
    return parameters.changed(edit_threshold=1.0, confidence_threshold=threshold)
