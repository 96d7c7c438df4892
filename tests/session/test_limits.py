"""Limits and interrupts, in a process with a cap on its memory and its time."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.models import exported

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="The cap on memory is Linux's.")

MEMORY = "of memory, and"
REFUSALS = {
    "beams": "from 1 to 256",
    "batch": "70,000 sequences, one for each beam of each prompt, and the limit is 65,536",
    "batch times beams": "100,000 sequences",
    "length": "the limit for this model is 32768",
    "characters": "the limit is 10,000,000",
    "padding": "Padding 5,001 prompts",
    "recordings": "Preparing 501 recordings",
    "music": "The cache for",
    **dict.fromkeys(("cache", "scores", "prompt", "prompt, optimized", "prompt, single file", "source"), MEMORY),
    **dict.fromkeys(("run", "recording", "plain file", "parity", "parity of a recording", "benchmark"), MEMORY),
}
MOMENTS = (
    *("a prompt", "a chunk", "an encoder", "run", "a plain file", "a token"),
    *("parity in the graph", "parity in PyTorch", "locate", "benchmark", "blame"),
)


@pytest.fixture(scope="module")
def outcomes():
    # An export would not fit under the cap.
    for name in ("llama", "gpt2", "t5", "whisper", "musicgen", "wav2vec2", "resnet"):
        exported(name)
    command = [sys.executable, "-m", "tests.session.strain"]
    child = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert child.returncode == 0, child.stderr
    return json.loads(child.stdout.splitlines()[-1])


@pytest.mark.parametrize("case", REFUSALS)
def test_past_a_limit_the_call_is_refused_at_once(outcomes, case):
    assert REFUSALS[case] in outcomes["refusals"][case]


def test_a_long_prompt_that_fits_still_runs_afterwards(outcomes):
    assert outcomes["fitting"] == [1, 3002]


@pytest.mark.parametrize("moment", MOMENTS)
def test_an_interrupt_leaves_the_session_usable_and_the_model_as_it_was(outcomes, moment):
    assert outcomes["interrupted"].get(moment)
