"""The options that several commands share."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from profiler.core.errors import InputError


def path_option(*names: str, metavar: str, help: str) -> Any:
    """typer does not check the path, since the code that opens it gives the better message."""
    return Option(*names, metavar=metavar, help=help, readable=False)


def argument(metavar: str) -> Any:
    """The command's docstring describes it, since typer's own list would show its Python type."""
    return Argument(metavar=metavar, hidden=True, readable=False)


Simulate = Annotated[
    bool,
    Option(
        "--simulate",
        help="Run vLLM's own code on a simulated GPU. The first time, this installs vLLM.",
    ),
]
Json = Annotated[bool, Option("--json", help="Print one JSON object per line.")]
Details = Annotated[bool, Option("--details", help="Print every table, not only the answer.")]
Rules = Annotated[bool, Option("--rules", help="Also compare with the rules of thumb.")]
CalibrationFile = Annotated[
    Path | None,
    path_option(metavar="FILE", help="Predict with constants from `kvscope calibrate`."),
]
Gpu = Annotated[
    str | None, Option(metavar="NAME", help="The GPU, such as h100, 2xA100-80GB, 24GiB or cpu.")
]

# For run and submit.
ScenarioFile = Annotated[Path, argument("SCENARIO")]
SweepFolder = Annotated[
    Path | None,
    path_option(metavar="DIR", help="The results folder. [default: kvscope-results/<scenario>]"),
]

# For run and bisect.
GpuList = Annotated[
    str | None,
    Option(metavar="LIST", help="The GPUs to use, such as 0,1. [default: all visible]"),
]

# For compare and bisect.
MaxLoss = Annotated[
    str | None,
    Option(
        metavar="LIMIT",
        help="The largest loss of KV capacity that passes, as a percentage or in tokens. "
        "[default: 1%]",
    ),
]
Thresholds = Annotated[
    list[str] | None,
    Option(
        "--threshold",
        metavar="FIGURE=LIMIT",
        help="A limit for another figure, such as activation=256MiB or weights=2%. Repeatable.",
    ),
]

# For estimate and plan.
ModelAndFlags = Annotated[list[str] | None, argument("MODEL FLAGS")]
PredictedVersion = Annotated[
    str | None, Option(metavar="VERSION", help="The engine's version. [default: the newest]")
]
CompileCache = Annotated[
    str | None,
    Option(
        metavar="cold|warm",
        help="Whether the engine has compiled this model before. [default: a first start]",
    ),
]
Env = Annotated[
    list[str] | None,
    Option(metavar="NAME=VALUE", help="An environment variable for the engine. Repeatable."),
]
KvQuote = Annotated[
    str | None,
    Option(
        metavar="SIZE/TOKENS",
        help="A known KV cache size for the KV rule of thumb, such as 14GB/32k.",
    ),
]

# For import, attach and compare, where a log or a server may not show everything.
ModelOverride = Annotated[
    str | None,
    Option("--model", metavar="MODEL", help="The model: a Hub id, a folder or a config file."),
]
EngineOverride = Annotated[
    str | None, Option(metavar="NAME", help="The engine, such as vllm, if it is not detected.")
]
VersionOverride = Annotated[
    str | None, Option(metavar="VERSION", help="The engine's version, if it does not report it.")
]
SettingOverrides = Annotated[
    list[str] | None,
    Option(
        "--set",
        metavar="NAME=VALUE",
        help="A vLLM setting that the log or server does not show, such as max_num_seqs=128. "
        "Repeatable.",
    ),
]


def overrides(
    gpu: str | None,
    model: str | None,
    engine: str | None,
    engine_version: str | None,
    settings: Sequence[str] | None,
    calibration: Path | None,
) -> dict[str, Any]:
    return {
        "gpu": gpu,
        "model": model,
        "engine": engine,
        "engine_version": engine_version,
        "settings": split_pairs(settings, "--set takes NAME=VALUE, as in max_num_seqs=128"),
        "calibration": calibration,
    }


def split_env(pairs: Sequence[str] | None) -> dict[str, str]:
    return split_pairs(pairs, "--env takes NAME=VALUE")


def split_thresholds(pairs: Sequence[str] | None) -> dict[str, str]:
    return split_pairs(pairs, "--threshold takes FIGURE=LIMIT, as in activation=256MiB")


def split_pairs(pairs: Sequence[str] | None, usage: str) -> dict[str, str]:
    if bad := [pair for pair in pairs or () if "=" not in pair]:
        raise InputError(f"{usage}; got '{bad[0]}'.")
    return dict(pair.split("=", 1) for pair in pairs or ())
