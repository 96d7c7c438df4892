"""Other libraries' harmless messages are hidden during our calls, and nothing else about logging changes."""

import logging
import warnings

import pytest
import transformers

from nbtools.base import progress
from tests.models import exported

HARMLESS = "`causal_conv1d_fn` is falling back to its reference PyTorch implementation because ..."


@pytest.fixture
def shown():
    """The messages that reach a handler of transformers' logger."""
    messages, handler = [], logging.Handler()
    handler.emit = lambda record: messages.append(record.getMessage())
    transformers.logging.add_handler(handler)
    yield messages
    assert not handler.filters
    logging.getLogger("transformers").removeHandler(handler)


@pytest.mark.quick
def test_only_harmless_messages_are_hidden_and_only_inside_our_work(shown):
    logger = logging.getLogger("transformers.some_model")
    with pytest.raises(ZeroDivisionError), progress.task("Work"):
        logger.warning(HARMLESS)
        logger.warning("Right-padding was detected!")
        raise ZeroDivisionError
    logger.warning(HARMLESS)
    assert shown == ["Right-padding was detected!", HARMLESS]


def test_the_users_own_filters_stay_as_they_were(recwarn):
    before = list(warnings.filters)
    with progress.task("Work"):
        warnings.warn("At least one mel filter has all zero values.", stacklevel=1)
        warnings.warn("This one matters.", stacklevel=1)
    assert [str(each.message) for each in recwarn] == ["This one matters."]
    assert warnings.filters == before


def test_two_lengths_warn_only_if_the_user_gave_both(shown):
    whisper, gpt2 = exported("whisper")[1], exported("gpt2")[1]
    whisper.parity()
    assert shown == []
    gpt2.generate("Hi", max_new_tokens=2, max_length=20)
    assert ["Both `max_new_tokens`" in message for message in shown] == [True]
