"""The shared definition of the generation settings, and what each search back end declares about them."""

import pytest

import nbtools as nb
from nbtools.data.generation_settings import SETTINGS, GenerationSetting, SearchBackend, ValueRule, validate_values
from nbtools.generation.continuous_batching import CONTINUOUS_BATCHING
from nbtools.generation.in_graph import SINGLE_FILE
from nbtools.generation.search.mixin import OWN_SEARCH
from nbtools.generation.settings import TRANSFORMERS_LOOP

pytestmark = pytest.mark.quick


@pytest.mark.parametrize("backend", [TRANSFORMERS_LOOP, OWN_SEARCH, CONTINUOUS_BATCHING, SINGLE_FILE])
def test_a_back_end_accepts_its_unsupported_settings_at_their_neutral_values_only(backend):
    assert backend.unsupported
    assert not backend.find_unsupported({name: SETTINGS[name].neutral for name in backend.unsupported})
    for name in backend.unsupported:
        with pytest.raises(nb.Error, match=name):
            backend.refuse_unsupported({name: 2})


def test_the_remedy_depends_on_where_the_setting_came_from():
    backend = SearchBackend({"min_p": "it is only a test"})
    backend.refuse_unsupported({"min_p": 0.1})
    with pytest.raises(nb.Error, match=r"only a test\. Leave it out"):
        backend.refuse_unsupported({"min_p": 0.1, "do_sample": True}, passed=["min_p"])
    with pytest.raises(nb.Error, match="generation_config sets it; pass min_p=None"):
        backend.refuse_unsupported({"min_p": 0.1, "do_sample": True}, passed=[])


def test_a_range_of_sampling_applies_only_when_sampling_and_yields_to_the_models_own():
    validate_values({"temperature": 0})
    with pytest.raises(nb.Error, match="temperature must be a number above 0"):
        validate_values({"temperature": 0, "do_sample": True})
    own = GenerationSetting("temperature", ValueRule(lambda value: value >= 0, "0 or more"))
    validate_values({"temperature": 0, "do_sample": True}, [own])
