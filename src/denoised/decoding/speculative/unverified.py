"""Block diffusion on a causal model. It serves `--no-self-speculation`, and most infills."""

from denoised.decoding.block.denoiser import Denoiser
from denoised.decoding.block.parameters import BlockParameters, DenoisingParameters
from denoised.decoding.block.sampler import Sampler
from denoised.decoding.block.sequence import TokenSequence
from denoised.decoding.decoder import Setup
from denoised.decoding.reply import Preview
from denoised.decoding.speculative.parameters import SpeculativeParameters
from denoised.decoding.speculative.verifier import NO_DRAFT, Verifier
from denoised.decoding.task import GenerateTask
from denoised.steps.segment import Steps


class UnverifiedDecoder:
    def __init__(self, task: GenerateTask[SpeculativeParameters], setup: Setup) -> None:
        self._task = task
        self._sequence = TokenSequence(task, setup)
        self.reply = self._sequence.reply
        sampler = Sampler(task, self.reply)
        denoising = task.parameters.model_dump(include=set(DenoisingParameters.model_fields))
        self._denoiser = Denoiser(self._sequence, sampler, BlockParameters(**denoising))
        self._verifier = Verifier(self._sequence, sampler)
        self.junction = self._verifier.junction

    def steps(self) -> Steps:
        parameters = self._task.parameters
        self._sequence.write_forced()
        while not self.reply.finish:
            start = len(self._sequence)
            if parameters.seeded and self._task.is_infill:
                start -= 1  # a token from the causal pass would not have seen the suffix
            elif parameters.seeded:
                yield from self._verifier.verify(NO_DRAFT)
            if not self.reply.finish:
                spare = 0 if parameters.seeded else parameters.block_length
                yield from self._sequence.prefill(start, spare=spare)
                yield from self._denoiser.denoise(start)
                self.reply.blocks += 1
            self._sequence.write_forced()

    def preview(self) -> Preview:
        return self._denoiser.preview()
