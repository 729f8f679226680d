import contextlib
import dataclasses
import json
import os
import pty
import subprocess
import sys

import pytest
from click.testing import CliRunner

from mlx_mlm.cli import main
from mlx_mlm.inference.fill_mask import fill_mask

TEXTS = ["The [MASK] sat in the café.", "It is <mask>,\u2028<mask>."]


def run(model, *arguments, stdin=None):
    return CliRunner().invoke(main, ["fill-mask", "--model", str(model), *arguments], input=stdin)


def test_json_has_a_line_for_each_text_and_nothing_else(tiny_bert):
    printed = [json.loads(line) for line in run(tiny_bert, "--json", "--top-k", "2", *TEXTS).stdout.splitlines()]
    assert printed == [dataclasses.asdict(result) for result in fill_mask(TEXTS, model=tiny_bert, top_k=2)]
    assert list(printed[0]) == ["text", "masks"]
    assert list(printed[0]["masks"][0][0]) == ["token", "token_id", "score", "sequence"]


def test_arguments_are_utf_8_even_in_an_ascii_locale(tiny_bert):
    undecoded = TEXTS[0].encode().decode("ascii", "surrogateescape")
    assert json.loads(run(tiny_bert, "--json", undecoded).stdout)["text"] == TEXTS[0]


def test_the_table_lists_each_target_with_its_probability(tiny_bert):
    (fills,) = fill_mask(TEXTS[0], model=tiny_bert, targets=["cat", "doctor"])[0].masks
    rows = [f"  {fill.token:6}  {fill.score:.4f}" for fill in fills]
    assert run(tiny_bert, TEXTS[0], "--target", "cat", "--target", "doctor").stdout.splitlines() == [TEXTS[0], *rows]


def test_joint_fills_keep_the_shape_of_the_json_and_get_a_line_for_each_sentence(tiny_bert):
    flags = ["--joint", "--max-pieces", "2", "--beams", "3", "--top-k", "2", TEXTS[1]]
    (result,) = fill_mask(TEXTS[1], model=tiny_bert, joint=True, max_pieces=2, beams=3, top_k=2)
    printed = json.loads(run(tiny_bert, "--json", *flags).stdout)
    assert printed == dataclasses.asdict(result)
    assert list(printed["masks"][1][1]) == ["token", "token_id", "score", "sequence", "token_ids"]
    rows = [line.split() for line in run(tiny_bert, *flags).stdout.split("\n")[1:-1]]
    assert [row[:3] for row in rows] == [[a.token, "|", b.token] for a, b in zip(*result.masks, strict=True)]
    assert [float(row[3]) for row in rows] == pytest.approx([fill.score for fill in result.masks[0]], abs=5e-5)


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n\r\n"), ("utf-16", "\r")])
def test_standard_input_reads_the_same_however_it_was_saved(encoding, newline, tiny_modernbert):
    data = newline.join(TEXTS).replace("é", "e\u0301").encode(encoding)
    result = run(tiny_modernbert, "--json", stdin=data)
    assert (result.exit_code, result.stdout) == (0, run(tiny_modernbert, "--json", *TEXTS).stdout)


@pytest.mark.parametrize(
    ("stdin", "message"),
    [(b"\n", "holds no text"), (b"[MASK]\ncaf\xe9 [MASK]", "line 2, is not valid UTF-8"), (b"[MASK]\nhi", "no mask")],
)
def test_bad_input_gets_one_message_and_no_result(stdin, message, tiny_bert):
    result = run(tiny_bert, stdin=stdin)
    assert (result.exit_code, result.stdout) == (1, "")
    assert result.stderr.startswith("Error: ") and message in result.stderr


def test_a_terminal_gets_bars_and_cannot_be_driven_by_the_text(tiny_bert):
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "mlx_mlm", "fill-mask", "--model", tiny_bert, "\x1b[2J The [MASK] sat."]
    with subprocess.Popen(command, stdout=theirs, env=os.environ | {"PYTHONIOENCODING": "utf-8"}):
        os.close(theirs)
        data = b""
        with contextlib.suppress(OSError):  # how Linux ends a terminal's output
            while block := os.read(ours, 4096):
                data += block
    os.close(ours)
    heading, *rows = data.decode().splitlines()
    assert r"\x1b[2J The" in heading and b"\x1b[2J" not in data
    assert len(rows) == 5 and all(set(row) & set("▏▎▍▌▋▊▉█") for row in rows)


def imported_by(*arguments):
    code = (
        "import sys; from mlx_mlm.cli import main; main(sys.argv[1:], standalone_mode=False); "
        "print(*{name.partition('.')[0] for name in sys.modules})"
    )
    done = subprocess.run([sys.executable, "-c", code, *arguments], stdout=subprocess.PIPE, text=True, check=True)
    return set(done.stdout.splitlines()[-1].split())


@pytest.mark.parametrize("command", ["fill-mask", "convert"])
def test_help_imports_nothing_heavy(command):
    assert imported_by(command, "--help") & {"click", "mlx", "numpy", "tokenizers", "rich"} == {"click"}


def test_an_answer_imports_nothing_that_it_does_not_need(tiny_bert):
    imported = imported_by("fill-mask", "--model", tiny_bert, "[MASK]")
    assert imported & {"mlx", "huggingface_hub", "rich", "torch", "transformers"} == {"mlx"}
