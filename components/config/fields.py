"""How an argument is declared. Its checks, merging, kind rules and docs all derive from this."""

import copy
import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, TypedDict, TypeVar

from kfp_trainjob.components.config import validators
from kfp_trainjob.contract import params
from kfp_trainjob.contract.secrets import secret_guard

if TYPE_CHECKING:
    from typing_extensions import Self, Unpack

_T = TypeVar("_T")
# How a step's value and the site's combine. "add" joins two lists or two dicts.
Merge = Literal["replace", "add", "deep"]


@dataclass(frozen=True)
class Rule:
    """What `argument` declares."""

    description: str
    check: Callable[[object, str], object] | None = None
    default: object = None
    merge: Merge = "replace"
    kinds: tuple[str, ...] = ()
    with_manifest: bool = False
    affects_result: bool = True
    is_inherited: bool = False
    is_location: bool = False
    is_definition: bool = False
    for_nodes: bool = False
    record: Literal["", "launch", "digest"] = ""
    yaml_type: type | None = None
    yaml_name: str = ""


class _Options(TypedDict, total=False):
    merge: Merge  # How the step's value combines with the site's.
    kinds: tuple[str, ...]  # The only job kinds that take it. Giving it chooses the first.
    with_manifest: bool  # It can be used with `manifest=`.
    affects_result: bool  # A change in it makes `retrain` train again.
    is_inherited: bool  # Later steps read it from this step when the pipeline is compiled.
    is_location: bool  # The value is a path or a URI that the step opens itself.
    is_definition: bool  # A function or a class may be given, whose source is then bundled.
    for_nodes: bool  # The value goes to the field of `JobSpec` with the same name.
    # "launch" stores the value for `reproduce`, and "digest" has a resume compare it.
    record: Literal["", "launch", "digest"]
    yaml_type: type | None  # The type of its own input in the committed component YAML.
    yaml_name: str  # The name of that input, where the argument's name is taken.


def argument(
    check: Callable[[object, str], object],
    description: str = "",
    *,
    default: _T,
    **options: "Unpack[_Options]",
) -> _T:
    """Declare a field of a step's arguments.

    Args:
        check: Returns the value in its normal form, or raises `UsageError`.
        description: Markdown for the docs. An argument that users cannot pass has none.
        default: The value when none is given. In `JobSettings` it is the site's default.
    """
    rule = Rule(description, check, default, **options)
    if isinstance(default, list | dict):
        return dataclasses.field(default_factory=lambda: copy.copy(default), metadata={Rule: rule})
    return dataclasses.field(default=default, metadata={Rule: rule})


def compile_time(
    description: str, *, affects_result: bool = True, with_manifest: bool = True
) -> Rule:
    """Declare an argument that is used up when the pipeline is compiled, and so is no field."""
    return Rule(description, affects_result=affects_result, with_manifest=with_manifest)


def rules(owner: type) -> Mapping[str, Rule]:
    """Return the rule of each field that was declared with `argument`."""
    found = dataclasses.fields(owner)
    return {each.name: each.metadata[Rule] for each in found if Rule in each.metadata}


def names(owner: type, where: Callable[[Rule], object]) -> list[str]:
    return [name for name, rule in rules(owner).items() if where(rule)]


def all_rules(owner: type) -> dict[str, Rule]:
    """Return the rules of the fields and of the compile-time arguments."""
    members = {name: value for base in owner.__mro__[::-1] for name, value in vars(base).items()}
    return {**rules(owner), **{k: v for k, v in members.items() if isinstance(v, Rule)}}


def check_one(owner: type, name: str, value: object) -> Any:
    check = rules(owner)[name].check
    assert check
    return check(value, name)


def check_values(given: Mapping[str, object]) -> None:
    """Refuse what no step may be given: too much, or a secret. Scores go to no job."""
    params.check_size({name: value for name, value in given.items() if name != "scores"})
    secret_guard.check(given)


@dataclass(frozen=True, kw_only=True)
class Arguments:
    """The base of each step's arguments.

    Before the step runs, a field or a part of one may hold `LATER` in place of its type.
    """

    # The fields that were set, since a value that equals the default still overrides the site's.
    given: frozenset[str] = dataclasses.field(default=frozenset(), repr=False)

    def __post_init__(self) -> None:
        declared = rules(type(self)).items()
        changed = {name for name, rule in declared if getattr(self, name) != rule.default}
        object.__setattr__(self, "given", self.given | changed)

    @classmethod
    def parse(cls, values: Mapping[str, object], step: str = "The step") -> "Self":
        """Check the values, alone and together. None and an empty string mean "not given"."""
        check_values(validators.table(values, step))
        checked = {
            name: check_one(cls, name, value)
            for name, value in validators.table(values, step, rules(cls)).items()
            if value is not None and value != ""
        }
        return cls().updated(checked).validated()

    def validated(self) -> "Self":
        """Check the fields against each other, and return the arguments in their normal form."""
        return self

    def updated(self, changes: Mapping[str, object]) -> "Self":
        """Return a copy in which these fields count as given. Their values are not checked."""
        made = copy.copy(self)
        vars(made).update(changes, given=self.given | changes.keys())
        return made

    def without(self, *names: str) -> "Self":
        kept = {name: value for name, value in self.as_dict().items() if name not in names}
        return type(self)().updated(kept)

    def as_dict(self, where: Callable[[Rule], object] = lambda _: True) -> params.Object:
        """Return the fields that were given, or those among them whose rule passes `where`."""
        wanted = names(type(self), where)
        return {name: getattr(self, name) for name in wanted if name in self.given}
