"""Each method's parameters, and the options that are derived from them."""

import pytest
from pydantic import ValidationError

from denoised.decoding.block.parameters import BlockParameters
from denoised.decoding.canvas.parameters import CanvasParameters
from denoised.decoding.masked.parameters import MaskedParameters
from denoised.decoding.speculative.parameters import SpeculativeParameters
from denoised.errors import InvalidRequest, StartupError
from denoised.models.description import describe
from denoised.settings import Settings
from denoised.settings.decoding import METHOD_PARAMETERS, DecodingOptions
from harness.ggufs import blocks


@pytest.mark.parametrize("kind", METHOD_PARAMETERS)
def test_a_parameter_with_a_docstring_is_an_option_with_its_bounds_and_its_help(kind):
    for name, field in kind.model_fields.items():
        option = Settings.model_fields.get(name)
        assert bool(option) == bool(field.description)
        if option:
            assert field.description in option.description
            assert all(bound in option.metadata for bound in field.metadata)
            assert option.default is None


def test_a_parameter_of_another_method_is_an_error_and_an_option_for_one_is_named():
    with pytest.raises(ValidationError, match="canvas_steps"):
        MaskedParameters().changed(canvas_steps=3)
    options = DecodingOptions(
        canvas_steps=3, top_k=-1, top_p=1, dual_cache=False, seed=1, min_p=0.5
    )
    assert options.unused_by(MaskedParameters()) == ["canvas_steps"]
    assert options.unused_by(CanvasParameters()) == ["min_p"]
    assert options.applied_to(MaskedParameters()) == MaskedParameters(dual_cache=False, min_p=0.5)


@pytest.mark.parametrize(
    ("parameters", "name", "refused", "harmless"),
    [
        (BlockParameters(), "self_speculation", True, False),
        (SpeculativeParameters(), "edit_threshold", 0, 1),
    ],
)
def test_what_only_the_other_kind_of_block_model_can_do_is_refused(
    parameters, name, refused, harmless
):
    DecodingOptions(**{name: harmless}).check(parameters, step_rows=512)
    with pytest.raises(InvalidRequest) as caught:
        DecodingOptions(**{name: refused}).check(parameters, step_rows=512)
    assert caught.value.param == name


def test_a_file_with_an_impossible_default_is_refused_by_name(tmp_path):
    path = blocks.write_nemotron(
        tmp_path / "m.gguf", keys={"nemotron_labs.diffusion.block_length": 0}
    )
    with pytest.raises(StartupError, match="stores 0 as its block_length"):
        describe(path)
