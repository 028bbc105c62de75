"""Block diffusion as a method."""

from denoised.decoding.block.decoder import BlockDecoder
from denoised.decoding.block.parameters import BlockParameters
from denoised.decoding.block.scorer import BlockScorer
from denoised.decoding.method import Method, ModelFacts

_FACTS = ModelFacts(uses_mask_token=True, has_narrow_steps=True, may_be_shifted=False)


def block_method(parameters: BlockParameters) -> Method[BlockParameters]:
    return Method(facts=_FACTS, parameters=parameters, decoder=BlockDecoder, scorer=BlockScorer)
