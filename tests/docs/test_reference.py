"""The generated pages say what the code says, and the others name only keys that exist."""

import re

from docs import generate
from mfu_monitor.schema.metrics import METRICS
from tests.docs.pages import PAGES, text_of

# Keys of wandb alone, and the start of the totals' keys.
NOT_METRICS = {"perf/step", "perf/waterfall", "perf/batch_sizes", "perf/mfu_at_least", "perf/total_"}


def test_the_generated_pages_are_fresh():
    stale = [path.name for path, text in generate.pages().items() if path.read_text(encoding="utf-8") != text]
    assert not stale, f"run `{generate.COMMAND}` and commit the result"


def test_the_reference_describes_every_option():
    callback = generate.mfu_monitor.MFUCallback
    assert set(generate.described_arguments(callback)) == {p.name for p in generate.parameters(callback)}


def test_the_pages_name_only_keys_that_exist():
    user_pages = [page for page in PAGES if not page.startswith("docs/development/")]
    named = {key for page in user_pages for key in re.findall(r"perf/\w+", text_of(page))}
    assert named - METRICS.keys() - NOT_METRICS == set()
