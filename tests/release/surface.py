"""Describes the public surface of whichever autotune is importable, as sorted lines of text.

A test requires every line of `pinned/PART.txt`, which this script printed for release 0.1.0 (commit 8db306c):

    PYTHONPATH=RELEASE_CHECKOUT python surface.py PART

It changes files in the working directory, so run it in an empty one, on the fake machine of tests/conftest.py.
Never regenerate those files from later code. Add a later release's lines to them.
"""

import contextlib
import gzip
import inspect
import io
import json
import pkgutil
import shlex
import shutil
import sys
from pathlib import Path
from unittest import mock

import typer

import autotune
from autotune import cli

RELEASED_FILES = Path(__file__).parents[1] / "store" / "release_0_1_0"
FILES = {
    "job.py": "import time, autotune\nwhile True:\n    time.sleep(0.02)\n    autotune.step()\n",
    "short.py": "import time, autotune\nfor _ in range(9):\n    with autotune.region('a'):\n        time.sleep(0.05)\n",
    "broken.py": "raise SystemExit(3)",
    "space.toml": "gpu_cap_w = [300]",
    "empty.json": "{}",
    "profile.toml": "frequency_mhz = [1200, 2700]\n[regions.solve]\ncpu_w = [55, 110]\n",
    "modules.csv": "module,cpu_at_min_freq,cpu_at_max_freq,dram_at_min_freq,dram_at_max_freq\nnode,1,1,1,1\n",
    "two.csv": "workload,is_default,gpu_cap_w,time_s,energy_j,counter_gpu_busy\n"
    + "".join(
        f"{name},{1 if cap_w == 400 else 0},{cap_w},{1 + share * (400 - cap_w) / 400},{cap_w},{cap_w / 500}\n"
        for name, share in (("a", 0.2), ("b", 0.6))
        for cap_w in (400, 300, 200)
    ),
}
# In this order, since later commands use what earlier ones stored. `calibrate` needs a CPU whose energy follows its
# frequency, so tests/analysis/test_budget.py checks its keys.
JSON_COMMANDS = [
    "doctor --simulate a100",
    "doctor",
    "restore",
    "install-guard --folder guard",
    "slurm job",
    "studies",
    "studies list",
    "studies show STUDY",
    "studies savings --storage measured.journal",
    "studies copy --to other.journal STUDY",
    "studies delete --storage other.journal STUDY",
    "recommend checked.json",
    "recommend checked.json --format shell",
    "failures",
    "explain STUDY",
    "explain two.csv",
    "compare two.csv:a two.csv:b",
    "report STUDY",
    "budget 450W STUDY",
    "budget 80W --profile profile.toml --modules modules.csv",
    "export STUDY",
    "export STUDY -o out.csv",
    "import two.csv",
    "replay two.csv --cold --trials 2",
    "counters two.csv",
    "measure short.py",
    "run --simulate a100 --space space.toml --trials 1 --no-robustness job.py",
    "sweep --simulate a100 --space space.toml job.py",
    "robustness --simulate a100 --variant a=broken.py --variant b=broken.py",
    "techniques --simulate a100 broken.py",
    "apply unchanged.json",
    "exec unchanged.json -- true",
]
FAILING_COMMANDS = [
    "no-such-command",
    "run",
    "run --no-such-flag job.py",
    "run --simulate a100 missing.py",
    "run --simulate no-such-machine job.py",
    "run --simulate a100 --objective speed job.py",
    "run --simulate a100 --max-slowdown 5 job.py",
    "run --simulate a100 --max-time soon job.py",
    "run --simulate a100 --trials 0 job.py",
    "run --simulate a100 --space missing.toml job.py",
    "run --simulate a100 --replicas --distributed job.py",
    "run --simulate a100 broken.py",
    "measure --progress ( job.py",
    "measure broken.py",
    "doctor --meter none",
    "exec checked.json",
    "exec unchanged.json -- false",
    "apply empty.json",
    "recommend missing.json",
    "recommend checked.json --format xml",
    "slurm nothing",
    "robustness --simulate a100 --variant nameless",
    "techniques --simulate a100 missing.py",
    "failures no-such-study",
    "report no-such-study",
    "report STUDY --run-length long",
    "explain two.csv --workload c",
    "compare two.csv two.csv",
    "budget lots",
    "budget 10W --profile profile.toml --modules modules.csv",
    "budget 80W --profile profile.toml --modules two.csv",
    "calibrate",
    "sweep --simulate a100",
    "replay missing.csv",
    "import modules.csv",
    "export no-such-study",
    "counters modules.csv",
    "studies show no-such-study",
    "studies delete no-such-study",
    "studies copy",
    "studies --json list",
    "studies --storage job.py",
]
# These map names that depend on the machine or the job, such as knobs and counters. Their keys are written as *.
MAPPINGS = {
    *("setting", "start", "recommended", "own_best", "failed_settings", "safe_range", "caps_w", "hardware"),
    *("watts", "domains", "meters", "counters", "regions", "variants", "frameworks", "variables"),
    *("resources", "importance", "dependence", "similar", "kept", "dropped"),
}


def command_lines(command=None, path="autotune"):
    """Yield each command, each spelling of its flags, and its arguments by position."""
    command = command or typer.main.get_command(cli.app)
    yield path
    arguments = [each for each in command.params if each.param_type_name == "argument"]
    for position, argument in enumerate(arguments, 1):
        yield f"{path} argument {position}{'...' if argument.nargs == -1 else ''}"
    for option in command.params:
        if option.param_type_name == "option":
            value = "" if option.is_flag else " VALUE"
            yield from (f"{path} {flag}{value}{'...' if option.multiple else ''}" for flag in option.opts)
    required = [each.opts[0] for each in command.params if each.required and each.param_type_name == "option"]
    yield f"{path} requires {sum(1 for each in arguments if each.required)} arguments and flags {sorted(required)}"
    for name, subcommand in getattr(command, "commands", {}).items():
        yield from command_lines(subcommand, f"{path} {name}")


def signature_lines(name, function):
    """Yield the ways to pass each parameter, and which are required. An optional one added later changes no line."""
    parameters = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
    required = []
    for position, each in enumerate(parameters, 1):
        if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            yield f"{name} takes any {'keyword' if each.kind == each.VAR_KEYWORD else 'position'}"
            continue
        if each.kind != each.KEYWORD_ONLY:
            yield f"{name} takes {each.name} at position {position}"
        if each.kind != each.POSITIONAL_ONLY:
            yield f"{name} takes {each.name} by keyword"
        if each.default is each.empty:
            required.append(each.name)
    yield f"{name} requires {required}"


def class_lines(name, cls, methods):
    """Yield the signatures of these methods, or for a property only its presence."""
    for method in methods:
        member = getattr(cls, method)
        yield f"{name}.{method}"
        if callable(member):
            yield from signature_lines(f"{name}.{method}", member)


def library_lines():
    """Yield the library's names, with their signatures, fields and base classes."""
    from autotune.search.sampler import SurrogateSampler

    yield from (f"autotune.{name}" for name in autotune.__all__ if getattr(autotune, name))
    for name in ("applied", "region", "step", "tune", "tuning"):
        yield from signature_lines(name, getattr(autotune, name))
    tuner = type(autotune.tuning(simulate="a100"))
    yield from class_lines("tuning()", tuner, ["step", "recommendation"])
    yield from class_lines("Recommendation", autotune.Recommendation, ["save", "load", "as_json", "headline"])
    yield from (f"Recommendation.{field}" for field in autotune.Recommendation.model_fields)
    hooks = ["infer_relative_search_space", "sample_relative", "sample_independent"]
    yield from class_lines("SurrogateSampler", SurrogateSampler, ["__init__", *hooks])
    for cls in (autotune.AutotuneError, autotune.AutotuneWarning, SurrogateSampler):
        yield from (f"{cls.__name__} is a {base.__name__}" for base in cls.__mro__[1:-1])
    yield from callback_lines()


def callback_lines():
    """Yield the callbacks' signatures. Their frameworks are slow to import, or absent, so stand-ins serve."""
    framework = mock.Mock(Callback=object, TrainerCallback=object, callbacks=mock.Mock(Callback=object))
    with mock.patch.dict(
        sys.modules, dict.fromkeys(("keras", "lightning", "lightning.pytorch", "transformers"), framework)
    ):
        for name in ("keras", "lightning", "transformers"):
            callback = pkgutil.resolve_name(f"autotune.callbacks.{name}:TuningCallback")
            yield from class_lines(f"callbacks.{name}.TuningCallback", callback, ["__init__", "recommendation"])


def key_paths(value, path=""):
    """Yield the path of every key in a JSON document, such as .change.edp.low or .trials[].phase."""
    if isinstance(value, list):
        for item in value:
            yield from key_paths(item, f"{path}[]")
    elif isinstance(value, dict):
        is_mapping = path.rpartition(".")[2].removesuffix("[]") in MAPPINGS
        for key, item in value.items():
            if not is_mapping:
                yield f"{path}.{key}"
            yield from key_paths(item, f"{path}.{'*' if is_mapping else key}")


def prepare_files():
    """Fill the working directory with the commands' inputs, and make the released store the default one."""
    for name, text in FILES.items():
        Path(name).write_text(text)
    Path("studies.journal").write_bytes(gzip.decompress((RELEASED_FILES / "studies.journal.gz").read_bytes()))
    Path("measured.journal").write_text(Path("studies.journal").read_text().replace('"simulated"', '"measured"'))
    Path("pyproject.toml").write_text('[tool.autotune]\nstorage = "studies.journal"\n')
    shutil.copy(RELEASED_FILES / "checked.json", ".")
    hardware = json.loads(run("doctor", "--json")[1])["hardware"]
    autotune.Recommendation.untuned("job", "edp").model_copy(update={"hardware": hardware}).save("unchanged.json")


def run(line, *flags):
    """Run a command in this process, which saves its start-up. Return its exit status and standard output."""
    words = shlex.split(line.replace("STUDY", json.loads(Path("checked.json").read_text())["study"]))
    end = words.index("--") if "--" in words else len(words)
    output = io.StringIO()
    with mock.patch("sys.argv", ["autotune", *words[:end], *flags, *words[end:]]), contextlib.redirect_stdout(output):
        try:
            cli.main()
        except SystemExit as leaving:
            return leaving.code or 0, output.getvalue()
    return 0, output.getvalue()


def json_lines():
    """Yield the keys of each command's JSON document."""
    prepare_files()
    installer = "autotune.hardware.guard.install"  # the real one needs root
    with mock.patch(f"{installer}.install"), mock.patch(f"{installer}.sudoers_line", return_value=""):
        for line in JSON_COMMANDS:
            status, output = run(line, "--json")
            assert status == 0, line
            yield from (f"{line}: {path}" for path in key_paths(json.loads(output)))


def status_lines():
    """Yield the exit status of each command that must fail."""
    prepare_files()
    return (f"{line}: {run(line)[0]}" for line in FAILING_COMMANDS)


PARTS = {"commands": command_lines, "library": library_lines, "json": json_lines, "statuses": status_lines}

if __name__ == "__main__":
    print("\n".join(sorted(set(PARTS[sys.argv[1]]()))))
