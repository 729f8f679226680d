"""Every command, flag and public name of a release still works as it did. More may be added."""

import copy
import json
from pathlib import Path

import pytest

from tests.released.interface import broken_calls, broken_uses, interface, parameters

SNAPSHOTS = [Path(__file__).parent / "8cb962a" / "interface.json"]


@pytest.mark.parametrize("snapshot", SNAPSHOTS, ids=lambda path: path.parent.name)
@pytest.mark.parametrize(("part", "broken"), [("commands", broken_uses), ("names", broken_calls)])
def test_what_was_released_is_still_there(snapshot, part, broken):
    old, new = json.loads(snapshot.read_text())[part], interface()[part]
    assert sorted(old.keys() - new.keys()) == []
    assert [f"{name}: {reason}" for name in old for reason in broken(old[name], new[name])] == []


@pytest.mark.parametrize(
    ("new", "compatible"),
    [
        (lambda a, b=1, d=0, *, c=2, e=0, **more: None, True),
        (lambda a=0, b=1, c=2, **others: None, True),
        (lambda a, d=0, b=1, *, c=2, **more: None, False),
        (lambda a, /, b=1, *, c=2, **more: None, False),
        (lambda a, b=1, *, c=3, **more: None, False),
        (lambda a, b=1, *, c=2, e, **more: None, False),
        (lambda a, b=1, **more: None, False),
        (lambda a, b=1, *, c=2: None, False),
    ],
)
def test_only_additions_to_a_signature_pass(new, compatible):
    old = parameters(lambda a, b=1, *, c=2, **more: None)
    assert (not list(broken_calls(old, parameters(new)))) == compatible


def test_a_lost_alias_or_choice_is_noticed():
    old = json.loads(SNAPSHOTS[0].read_text())["commands"]["mlx-mlm train"]
    new = copy.deepcopy(old)
    del new["flags"]["--output_dir"]
    new["flags"]["--dtype"]["choices"].remove("float16")
    assert sorted(broken_uses(old, new)) == ["--dtype no longer takes float16", "--output_dir is gone"]
    assert list(broken_uses(new, old)) == []
