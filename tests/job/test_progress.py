"""Progress from a program's output: the number in the line, and never a clock or a measurement."""

import random
import re

import pytest

from autotune.job.progress import Lines, ProgressReader
from autotune.measure.rhythm import steps_between
from autotune.measure.steps import Steps


def read(output, pattern=None):
    """Feed (time, text) pairs to a job's steps."""
    reader, lines, steps = ProgressReader(pattern and re.compile(pattern)), Lines(), Steps()
    for at_s, text in output:
        steps.add(reader.events(lines.cut(text.encode()) + lines.unfinished, at_s))
    return steps


def pace_s(steps):
    taken = steps_between(steps.since(-1))
    return sum(step.length_s for step in taken) / sum(step.work for step in taken)


def bar(n, total=5000, title=""):
    return f"\r{title}{100 * n // total:3d}%|█▌    | {n}/{total} [00:{n % 60:02d}<01:02, 89.1it/s, loss=0.{n % 7}]"


@pytest.mark.parametrize("step_s", [0.004, 0.007])
@pytest.mark.parametrize("pattern", [None, r"(\d+)/5000", r"\d+/5000", "loss"])
def test_a_bar_that_is_drawn_by_the_clock_shows_the_pace(step_s, pattern):
    steps = read([(tick / 10, bar(int(tick / 10 / step_s))) for tick in range(60)], pattern)
    assert pace_s(steps) == pytest.approx(step_s, rel=0.01)
    assert steps.count == int(5.9 / step_s)


def test_bars_that_vanish_each_epoch_add_up_and_the_inner_one_counts():
    output = []
    for epoch in range(8):
        output.append((epoch, bar(epoch, 8, "epochs: ")))
        output += [(epoch + n / 100, bar(n, 100, f"Epoch {epoch}: ")) for n in range(0, 100, 11)]
    steps = read(output)
    assert steps.label == "the progress bar 'Epoch #'"
    assert pace_s(steps) == pytest.approx(0.01, rel=0.01)


@pytest.mark.parametrize(
    ("line", "each"),
    [
        (lambda n: f"step {n}", 1),
        (lambda n: f"step {n} w=0.3 (345.2 examples/s) load_time 0.1, 12 MB/s", 1),
        (lambda n: f"Load step {n}: converged", 1),
        (lambda n: f"iter{n} min 0.1", 1),
        (lambda n: f"Time = {0.002 * (n + 1):g}s", 1),
        (lambda n: f"\r 4%|  | {1 + n / 20:.2f}k/10.0k [00:01<01:00, 50.0it/s]", 50),
        (
            lambda n: f"2026-01-05 10:00:{n % 60:02d},123 INFO iter {10 * n:,}: loss 0.5, {n * 0.3:.1f} s",
            10,
        ),
        (lambda n: f"{100 * n:8d}   1.44   -6.77   {random.randrange(99)}", 100),
        (lambda n: f"Time = {0.002 * (n + 1):g}\nGAMG: Solving for p, No Iterations {random.randrange(1, 9)}", 1),
        (lambda n: f"| epoch {n // 20:3d} | {n % 20 * 5:5d}/  100 batches | ms/batch {random.random():5.2f}", 5),
        (lambda n: f"\x1b[1m{4 * n}/900\x1b[0m ━━━━ {n}s 4ms/step - loss: 0.3", 4),
        (lambda n: f"[rank 0] step {n}\n[rank 1] step {n}", 1),
    ],
)
def test_a_rising_number_is_progress(line, each):
    random.seed(0)
    steps = read([(0.3 * n, f"{line(n)}\n") for n in range(60)])
    assert pace_s(steps) == pytest.approx(0.3 / each, rel=0.01)


@pytest.mark.parametrize(
    "line",
    [
        lambda n: f"10:{n // 60:02d}:{n % 60:02d} still working",
        lambda n: f"heartbeat seq={n}",
        lambda n: f"Waiting for the data server ({n}/600)",
        lambda n: f"Receiving objects:  12% ({7 * n}/9000), 1.2 MiB | 3.0 MiB/s",
        lambda n: f"[{1767600000 + 0.3 * n:.3f}] waiting",
        lambda n: f"t={300 * n} working",
        lambda n: f"used {500 + 3 * n} MB",
        lambda n: f"mean {round(900 * n / (n + 3))}",
        lambda n: f"top1 {1 - 1 / (n + 2):.4f}",
        lambda n: f"tokens {random.randrange(100, 999)}",
        lambda n: bar(n, title="Loading checkpoint shards: "),
        lambda n: f"\r 4%|  | {n}.1M/5.00G [00:01<01:00, 50.0MB/s]",
    ],
)
def test_clocks_measurements_and_preparation_are_not(line):
    random.seed(0)
    assert read([(0.3 * n, f"{line(n)}\n") for n in range(200)]).label is None


def test_output_that_comes_in_blocks_still_shows_the_pace():
    text = "".join(f"iteration {n} residual 1e-3\n" for n in range(3000))
    blocks = [(0.01 * text[:end].count("\n"), text[end - 4096 : end]) for end in range(4096, len(text), 4096)]
    assert pace_s(read(blocks)) == pytest.approx(0.01, rel=0.01)


@pytest.mark.parametrize(
    ("pattern", "count"), [(r"iter (\d+)", 491), (r"iter \d+", 50), (r"(iter|epoch)", 50), (r"loss (\S+)", 50)]
)
def test_a_group_names_the_number_and_without_one_lines_count(pattern, count):
    random.seed(0)
    assert read([(n, f"iter {10 * n} loss {random.random():.3f}\n") for n in range(50)], pattern).count == count


def test_a_nan_says_whether_that_loss_was_ever_a_number():
    lines = ["train loss 0.5, val loss nan", "train loss: NaN", "no loss of data"]
    assert [event.detail for event in ProgressReader(None).remarks(lines, 0)] == [
        ["val loss", False],
        ["train loss", True],
    ]


def test_a_named_counter_beats_an_earlier_one_and_one_of_the_start_up_soon_gives_way():
    timer = [(n / 4, f"[gpu] reading {n}\n") for n in range(40)]
    assert "iter" in read(sorted([*timer, *((n + 0.1, f"iter {20 * n}\n") for n in range(10))])).label
    shards = [(n / 2, f"batch {n} is cached\n") for n in range(60)]
    assert "iter" in read([*shards, *((30 + n, f"iter {n}\n") for n in range(8))]).label


def test_a_secret_in_a_counted_line_stays_out_of_its_label():
    assert read([(n, f"token=abcdef step {n}\n") for n in range(9)]).label.endswith("'token=*** step N'")
