"""What `tune` says of its result, and what the command saves of it."""

from pathlib import Path

import pytest

from mfu_monitor.cli.tune import _save_empty
from mfu_monitor.schema.recipe import Model, Setting, read_recipe
from mfu_monitor.schema.tuning import KEPT, NO_GAIN, NOT_ALLOWED, ChangeTrial, Figures, Tuning
from tests.support.helpers import FIXTURES

RECIPE = (FIXTURES / "recipe_v1.json").read_text()


def tuning(*rows):
    """The step takes 1 s as it is. A row is a name, a status, a step time and a gain."""
    trials = [
        ChangeTrial(
            name=name, title=name, status=status, setting=Setting(change=name), step_time_s=s, speedup=gain
        )
        for name, status, s, gain in rows
    ]
    kept = [trial for trial in trials if trial.status == KEPT]
    model = Model(name="Net", parameters=1, fingerprint="0")
    return Tuning(model=model, device="CPU", before=Figures(step_time_s=1.0), trials=trials, kept=kept)


def test_a_gain_that_needs_consent_is_named_beside_kept_changes():
    lines = str(tuning(("tf32", NOT_ALLOWED, 0.25, 4.0), ("attention", KEPT, 0.5, 2.0))).splitlines()
    assert "with 1 change" in lines[0] and "--allow tf32" in lines[2]
    assert lines[1].startswith("tf32 would be 4.00 times as fast as the step that it was tried on")


@pytest.mark.parametrize(("seconds", "gain", "notes"), [(0.5, 0.95, 0), (0.4, 0.84, 1), (0.6, 1.0, 1)])
def test_a_gain_that_contradicts_the_step_times_gets_one_note(seconds, gain, notes):
    rows = [(name, NO_GAIN, seconds, gain) for name in ("experts", "fused_optimizer")]
    assert str(tuning(("attention", KEPT, 0.5, 2.0), *rows)).count("timed again") == notes


@pytest.mark.parametrize(
    "earlier", [None, "", RECIPE, RECIPE.replace('"version": 1', '"version": 2')], ids=range(4)
)
def test_a_search_that_keeps_nothing_replaces_no_changes(earlier):
    path = Path("mfu_recipe.json")
    if earlier is not None:
        path.write_text(earlier)
    assert ("is left as it is" in _save_empty(tuning().recipe(), path)) == bool(earlier)
    assert path.read_text() == earlier if earlier else read_recipe(path).changes == ()
