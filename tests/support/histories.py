"""What the random histories share. HISTORIES=500 in the environment runs more of them."""

import os
from dataclasses import replace

import pytest
from hypothesis import settings
from hypothesis.stateful import run_state_machine_as_test

from tests.support import local

TIME_LIMIT = [pytest.mark.timeout(0)] if "HISTORIES" in os.environ else []


class Killable(local.Watched):
    blocks_left = None

    def __init__(self, stand_in):
        super().__init__()
        self.stand_in = stand_in

    def process_images(self, work, plan):
        self.options = work.decode_options
        for number, block in enumerate(super().process_images(replace(work, model=self.stand_in(work.model)), plan)):
            if number == self.blocks_left:
                raise KeyboardInterrupt
            yield block


def as_the_model_wrote(rows):
    if "model_caption" not in rows:
        return rows
    return rows.assign(caption=rows.model_caption.where(rows.origin == "person", rows.caption))


def run_histories(machine, in_ci):
    examples = int(os.environ.get("HISTORIES", in_ci))
    chosen = settings(max_examples=examples, stateful_step_count=20, derandomize=True, deadline=None, database=None)
    run_state_machine_as_test(machine, settings=chosen)
