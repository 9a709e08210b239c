"""What release 0.1.0 offered and wrote. The fixtures came from that release, so they are never
written again. Its cache folder is in test_prefix_store.c, its saved chats are in
test_serve_page.py, and its model store is huggingface_hub's, as in test_cli_store.py."""

import re
from pathlib import Path

import numpy as np
import pytest
from real_models import EXACT_BOUND, row_errors

from synthetic.tiny import TOKENS

RELEASE = Path(__file__).parents[1] / "fixtures" / "release-0.1"


@pytest.mark.parametrize(
    "line", (RELEASE / "options.txt").read_text().splitlines(), ids=lambda line: line.split()[0]
)
def test_a_command_keeps_its_options(quern, line):
    command, *options = line.split()
    assert {*options} <= {*re.findall(r"^  (-\S+)", quern(command, "--help").stdout, re.M)}


def test_its_quantised_folder_computes_as_transformers_does(run_logits):
    """The expected logits are those of the folder's weights as mlx decodes them."""
    expected = np.load(RELEASE / "quantised.npy")
    logits = run_logits(RELEASE / "quantised", TOKENS[: len(expected)], "--device", "reference")
    assert row_errors(logits, expected).max() < EXACT_BOUND
