import contextlib
import os
import pty
import re
import subprocess
import sys

import pyte
from click.testing import CliRunner

from mlx_mlm.cli import main

MEASURED = r"Step \d+/12  loss \d\.\d{3}  [\d,]+ tokens/s  [\d.]+ [MG]B"
FIGURES = MEASURED + r"  \d\w+ left"


def arguments(model, corpus, output):
    options = ["--steps", 12, "--max-seq-length", 32, "--batch-size", 4, "--eval-every", 4, "--log-every", 5]
    return list(map(str, ["train", "--model", model, "--data", corpus, "--output", output, *options]))


def test_without_a_terminal_progress_is_plain_lines_on_standard_error(tiny_bert, corpus, output):
    result = CliRunner().invoke(main, arguments(tiny_bert, corpus, output))
    progress = [line for line in result.stderr.splitlines() if re.fullmatch(FIGURES, line)]
    assert [line.split()[1] for line in progress] == ["5/12", "10/12", "12/12"]
    assert [line.split()[1] for line in result.stderr.splitlines() if re.fullmatch(MEASURED, line)] == ["1/12"]
    assert re.findall(r"Step (\d+), held out: loss \d", result.stderr) == ["0", "4", "8", "12"]
    assert not re.search("[\x1b\r]", result.stderr)
    assert "tokens/s" not in result.stdout


def test_on_a_terminal_of_80_columns_one_bar_stays_below_whole_log_lines(tiny_bert, corpus, output):
    reader, terminal = pty.openpty()
    environment = {name: value for name, value in os.environ.items() if not name.startswith("TTY_")}
    environment |= {"TERM": "xterm", "COLUMNS": "80", "LINES": "60", "PYTHONUTF8": "1"}
    command = [sys.executable, "-m", "mlx_mlm", *arguments(tiny_bert, corpus, output)]
    screen, frames, pending = pyte.Screen(80, 60), [], b""
    with subprocess.Popen(command, stdin=terminal, stdout=terminal, stderr=terminal, env=environment) as process:
        os.close(terminal)
        with contextlib.suppress(OSError):  # how Linux says that the other end has closed
            while data := os.read(reader, 65536):
                pending += data
    os.close(reader)
    assert process.returncode == 0
    stream = pyte.ByteStream(screen)
    for frame in re.split(rb"(?=\r\x1b\[2K)", pending):
        stream.feed(frame)
        frames.append("\n".join(line.rstrip() for line in screen.display))

    assert any(re.search(rf"{FIGURES}\n.*Evaluating", frame) for frame in frames)
    last = frames[-1]
    assert re.findall(r"(?m)^Step (\d+), held out: loss [\d.]+, accuracy [\d.]+$", last) == ["0", "4", "8", "12"]
    assert re.search(rf"(?m)^━+ {FIGURES}\nTrained 12 steps", last)
    assert last.count("tokens/s") == 1
    assert "Evaluating" not in last
    assert not screen.cursor.hidden
