"""The load that a server is put under: a burst of requests, or another program's traffic."""

import re
from collections.abc import Mapping
from itertools import cycle, islice
from pathlib import PurePath
from typing import Annotated, Any, Self

from pydantic import (
    BeforeValidator,
    Field,
    SerializerFunctionWrapHandler,
    model_serializer,
    model_validator,
)

from profiler.core.value_types import (
    WORD_SCHEMA,
    Count,
    StrictData,
    as_list,
    parse_as,
    read_with,
    split_words,
    typed_or_text,
)

PLACEHOLDER = re.compile(r"\{(\w+)\}")
PLACEHOLDER_NAMES = ("url", "host", "port", "model", "output_dir")

_Lengths = Annotated[tuple[Count, ...], Field(min_length=1), BeforeValidator(as_list)]
_QUOTED = re.compile(r"""'[^']*'|"(?:\\.|[^"\\])*"|\\\S""", re.DOTALL)
_SHELL_SYNTAX = re.compile(r"^\s*\w+=|[|&;<>`]+|\$[\w{(]|(?<!\S)[~#]")


def _one_or_several(value: object) -> int | tuple[int, ...]:
    lengths: tuple[int, ...] = parse_as(_Lengths, value)
    return lengths[0] if len(lengths) == 1 else lengths


def _count_or_zero(value: object) -> int:
    count: int = 0 if value in (0, "0") else parse_as(Count, value)
    return count


def _word(value: object) -> str:
    if not isinstance(value, str | int | float):
        raise ValueError(
            f'expected a word, got {repr(value)[:60]}. A placeholder needs quotes, as in "{{url}}"'
        )
    return str(value)


def _words(value: object) -> object:
    """What only a shell understands would fail after the start, which takes minutes."""
    words = split_words(value) if isinstance(value, str) else value
    if isinstance(value, str) and (found := _SHELL_SYNTAX.search(_QUOTED.sub("_", value))):
        raise ValueError(
            f"no shell runs it, so `{found[0].strip()}` would have no effect. Put the line in "
            "sh -c '...', or quote that word to pass it as it is"
        )
    if isinstance(words, list) and words[:1] in ([], [""]):
        raise ValueError("it is empty. Give a program and its arguments")
    return words


class Workload(StrictData):
    """Requests that are all in flight at once."""

    concurrency: Annotated[Count, Field(le=10_000)] = Field(
        4, description="Requests in flight together."
    )
    prompt_tokens: _Lengths = Field(
        (256,), description="Exact prompt length, or several that the requests take in turn."
    )
    output_tokens: Annotated[Count | tuple[Count, ...], BeforeValidator(_one_or_several)] = Field(
        16, description="Exact length of each answer, or several that the requests take in turn."
    )
    shared_prefix_tokens: Annotated[
        int, read_with(_count_or_zero, typed_or_text("integer", "^[0-9]", minimum=0))
    ] = Field(0, description="How many tokens at the start of every prompt are the same.")

    @model_validator(mode="after")
    def _check_the_prefix(self) -> Self:
        if self.shared_prefix_tokens >= min(self.prompt_tokens):
            raise ValueError(
                f"shared_prefix_tokens ({self.shared_prefix_tokens:,}) is a part of each prompt, "
                f"so it must be below prompt_tokens ({min(self.prompt_tokens):,})"
            )
        return self

    @model_serializer(mode="wrap")
    def _without_an_empty_prefix(self, serialize: SerializerFunctionWrapHandler) -> Any:
        """A run's id is a hash of this, so what a release could not ask for is left out."""
        return {name: value for name, value in serialize(self).items() if value}

    @property
    def prompt_lengths(self) -> list[int]:
        """One length per request."""
        return list(islice(cycle(self.prompt_tokens), self.concurrency))

    @property
    def output_lengths(self) -> list[int]:
        """One length per request."""
        return list(islice(cycle(as_list(self.output_tokens)), self.concurrency))

    @property
    def lengths(self) -> list[tuple[int, int]]:
        """The prompt and the answer of each request."""
        return list(zip(self.prompt_lengths, self.output_lengths, strict=True))

    @property
    def longest_request(self) -> int:
        """In tokens, with its answer."""
        return max(map(sum, self.lengths))

    @property
    def summary(self) -> str:
        prompts = ",".join(map(str, self.prompt_tokens))
        outputs = ",".join(map(str, as_list(self.output_tokens)))
        shared = f", {self.shared_prefix_tokens} shared" if self.shared_prefix_tokens else ""
        return f"{self.concurrency}×({prompts}+{outputs}{shared})"


class CommandWorkload(StrictData):
    """A load generator that runs against the server while kvscope watches."""

    command: Annotated[
        tuple[Annotated[str, read_with(_word, WORD_SCHEMA)], ...],
        Field(min_length=1),
        BeforeValidator(_words, json_schema_input_type=str | list[str | float]),
    ] = Field(
        description="The program and its arguments. {url}, {host}, {port}, {model} and "
        "{output_dir} are filled in."
    )

    @property
    def placeholders(self) -> list[str]:
        """The names in braces, known or not."""
        return PLACEHOLDER.findall(" ".join(self.command))

    @property
    def summary(self) -> str:
        """The whole command, so that two workloads never have the same summary."""
        return " ".join([PurePath(self.command[0]).name, *self.command[1:]])


def _by_its_keys(value: object) -> object:
    """Reading it as one kind only keeps the other kind's complaints out of a message."""
    if isinstance(value, CommandWorkload):
        return value
    is_command = isinstance(value, Mapping) and "command" in value
    return (CommandWorkload if is_command else Workload).model_validate(value)


AnyWorkload = Annotated[Workload | CommandWorkload, BeforeValidator(_by_its_keys)]
