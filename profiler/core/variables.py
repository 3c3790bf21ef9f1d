"""Which values of environment variables may be shown. Any other is taken for a secret."""

import re

from profiler.core.errors import InputError

_CREDENTIAL_NAME = re.compile(
    r"PASS(?:WORD|WD|PHRASE)|SECRET|CREDENTIAL|APIKEY|TOKEN(?!S|IZ)"
    r"|(?:^|_)(?:KEYS?|AUTH|AUTHORIZATION|PASS|PW|PIN|PAT|CREDS?|COOKIE|DSN)(?:$|_)|(?:_PWD|(?<!BY)PASS|KEY)$"
)
_SWITCH = re.compile(r"|[01]|true|false|yes|no|on|off|none|null|auto", re.I)
_COUNT_NAME = re.compile(r"(?:^|_)(?:MAX|MIN|NUM|PER|SIZE|THRESHOLD|TIMEOUT|BUDGET)(?:$|_)")
_NUMBERS = re.compile(
    r"[+-]?\d{1,11}(?:\.\d{1,9})?(?:(?:[,.:;|x -]|e-?)\d{1,11})* ?[a-zA-Z%+]{0,3}"
)
_SHORT_WORD = re.compile(r"[A-Za-z]{1,5}\d{0,2}")
_BARE_URL = re.compile(
    r"[a-z+]+://(?:localhost|[\w-]+(?:\.[\w-]+)+|[\w-]+(?=:))(?::\d+)?(?:/|/v1)?"
)
_HUB_ID = re.compile(r"[\w.-]{2,40}/[\w.]{1,30}-[\w.-]{1,70}")
_PATH = re.compile(r"[~.]{0,2}/[\w./-]*")
_WORDS = re.compile(r"[\w.,:;+^=|*\[\] -]*")
_RANDOM = re.compile(r"(?!bfloat)(?<![^\W_])(?=[a-z]*\d)(?=\d*[a-z])[a-z\d]{8}", re.I)
"""Eight or more letters and digits together, as in a generated key."""
_LOGIN = re.compile(r"[^\s:@/]+:[^\s@]+@")
_TOKEN_IN_PATH = re.compile(r"(?=.*\d)(?=.*[a-z])(?=.*[A-Z])[A-Za-z\d]{12,}$")
"""A commit's hash has no capitals, and a model's name has dashes."""

_CHOICE_NAME = re.compile(
    r"(?:NCCL|GLOO|UCX|OMP|MKL|KMP|CUBLAS|CUDNN|TORCH|TORCHINDUCTOR|TORCHDYNAMO|TRITON|LC)_\w+"
    r"|(?:\w+_)?(?:BACKENDS?|MODE|LEVEL|METHOD|D?TYPE|FORMAT|LAYOUT|POLICY|STRATEGY|PRECISION"
    r"|QUANT|QUANTIZE|QUANTIZATION|KERNELS?|PLUGINS|DEVICE|ORDER|LOADING|TRANSPORT|ATTENTION"
    r"|VERBOSITY|WARMUP|BIND|OPS|IFNAME|REGION|HOST|IP|ADDR|PROXY|ENCODING|LANG|TZ|FAULT)"
    r"|PYTHON(?:WARNINGS|IOENCODING)|RUST_LOG|VLLM_USAGE_SOURCE",
    re.I,
)
"""Variables that choose among options. Their values are words."""
_PLACE_NAME = re.compile(
    r"\w*PATH|(?:\w+_)?(?:DIR|FOLDER|FILE|HOME|ROOT|CACHE|SOCK)|TMPDIR|LD_PRELOAD"
)
_HARMLESS_NAME = re.compile(
    r"PYTORCH_\w*ALLOC_CONF|\w+_VISIBLE_DEVICES|(?:https?|all|no)_proxy|HF_ENDPOINT"
    r"|(?:PIP|UV)_(?:\w*INDEX(?:_URL)?|FIND_LINKS|TRUSTED_HOST)|VLLM_(?:LOGGING|PROCESS_NAME)_\w+"
    r"|(?:HF_)?MODEL(?:_ID|_NAME)?|REVISION|LORA_ADAPTERS|CC|CXX"
    r"|SERVED_MODEL_NAME|\w+_ARCHS?(?:_LIST)?|\w+_SOCKET_IFNAME|NVIDIA_DRIVER_CAPABILITIES",
    re.I,
)
_SHELL_NAME = re.compile(r"[A-Za-z_]\w*", re.A)


def may_be_shown(name: str, value: str) -> bool:
    """Whether the variable is known to be harmless, or the value is plainly no secret."""
    if _SWITCH.fullmatch(value):
        return True
    if _PLACE_NAME.fullmatch(name) and value.startswith(("/", "~", ".")):
        return True
    if _CREDENTIAL_NAME.search(name.upper()):
        return bool(_COUNT_NAME.search(name) and _NUMBERS.fullmatch(value))
    if _HARMLESS_NAME.fullmatch(name):
        return not _has_secret_in_address(value)
    if _NUMBERS.fullmatch(value) or _SHORT_WORD.fullmatch(value):
        return True
    is_choice = _CHOICE_NAME.fullmatch(name) and _WORDS.fullmatch(value)
    is_place = _BARE_URL.fullmatch(value) or _HUB_ID.fullmatch(value) or _is_path(value)
    return bool(is_choice or is_place) and not _RANDOM.search(value)


def _has_secret_in_address(value: str) -> bool:
    """The filter finds a URL's login, but not a token in its path or a login with no scheme."""
    if "://" not in value:
        return bool(_LOGIN.match(value))
    return any(map(_TOKEN_IN_PATH.match, value.partition("?")[0].split("/")[3:]))


def _is_path(value: str) -> bool:
    return all(_PATH.fullmatch(part) for part in value.split(":"))


def is_credential(name: str, value: str) -> bool:
    """Whether the name says so. Other hidden values are only not known to be harmless."""
    return bool(_CREDENTIAL_NAME.search(name.upper())) and not may_be_shown(name, value)


def check_shell_name(name: str) -> None:
    if not _SHELL_NAME.fullmatch(name):
        raise InputError(
            f"{name[:60]!r} is not a variable's name. Use letters, digits and underscores, "
            "with no digit first."
        )
