"""Splits what a step passes to the user's program into the words that may be paths."""

import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

_SHELL = re.compile(r"(.*/)?(ba|da|a|z|k)?sh")
_OPERATORS = "();<>|&\n"
# What follows one of these is written or printed, and not read.
_NO_READERS = ("echo", "printf", "mkdir", "touch", "rm", "tee")


@dataclass(frozen=True)
class Word:
    text: str
    option: str = ""  # The option, key or variable whose value it is.
    follows_a_command: bool = False  # That may have made the file, or changed the folder.


def of_command(line: Sequence[str]) -> Iterator[Word]:
    """Yield the words of a command line, and those of a script that it gives to `sh -c`."""
    has_shell = False
    for before, text in zip(["", *line], line, strict=False):
        has_shell = has_shell or bool(_SHELL.fullmatch(before))
        if has_shell and re.fullmatch(r"-[a-z]*c[a-z]*", before):
            yield from _of_script(text)
        elif text.strip():
            yield _word(text, before if before.startswith("-") and "=" not in before else "")


def of_values(value: object, key: str = "") -> Iterator[Word]:
    if isinstance(value, Mapping):
        for name, item in value.items():
            yield from of_values(item, str(name))
    elif isinstance(value, list):
        for item in value:
            yield from of_values(item, key)
    elif isinstance(value, str) and value.strip():
        yield _word(value, key)


def _word(text: str, option: str) -> Word:
    """A path may itself hold an equals sign, as in /data/year=2024."""
    if named := re.fullmatch(r"(?s)((?:[-+\w.]+=)+)(.*)", text.strip()):
        return Word(named[2], named[1].split("=")[-2])
    return Word(text.strip(), option)


def _of_script(script: str) -> Iterator[Word]:
    script = re.sub(r"(?m)(^|\s)#.*", "", script.replace("\\\n", " "))
    lexer = shlex.shlex(script, posix=True, punctuation_chars=_OPERATORS)
    lexer.whitespace, lexer.whitespace_split, lexer.commenters = " \t\r", True, ""
    try:
        tokens = list(lexer)
    except ValueError:  # The shell has more kinds of quotes than shlex, and is the judge.
        return
    commands: list[list[str]] = [[]]
    for before, token in zip(["", *tokens], tokens, strict=False):
        if token.strip(_OPERATORS):
            commands[-1] += [] if before in (">", ">>", "&>", ">&") else [token]
        elif not {"<", ">"} & set(token):
            commands.append([])
    follows = False
    for command in filter(None, commands):
        if command[0] not in _NO_READERS:
            yield from (replace(word, follows_a_command=follows) for word in of_command(command))
        follows = follows or command[0] not in ("set", "export", "echo", "printf")
