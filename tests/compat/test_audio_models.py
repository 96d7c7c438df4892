"""The private names that the text-to-audio models rely on still exist."""

import inspect

import pytest
import transformers
from transformers.models.speecht5.modeling_speecht5 import SpeechT5SpeechDecoderPrenet

import nbtools as nb
from nbtools.compat.audio_models import PRENET_DROPOUT, count_qwen2_audio_frames

pytestmark = pytest.mark.quick


def test_the_prenet_applies_its_dropout_through_the_patched_method():
    assert f"self.{PRENET_DROPOUT}(" in inspect.getsource(SpeechT5SpeechDecoderPrenet.forward)


@pytest.mark.parametrize("hook", ["_validate_model_kwargs", "_prepare_generated_length"])
def test_generate_calls_the_overridden_methods(hook):
    assert f"self.{hook}(" in inspect.getsource(transformers.MusicgenForConditionalGeneration.generate)


def test_qwen2_audio_halves_its_frames_twice():
    assert count_qwen2_audio_frames(nb.tiny("qwen2_audio").model.audio_tower, 200) == (100, 50)
