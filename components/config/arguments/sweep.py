"""The arguments of `sweep` and of its steps, and the record of one trial."""

from dataclasses import asdict, dataclass

from kfp_trainjob.components.config import search_space, validators
from kfp_trainjob.components.config.fields import Arguments, argument, compile_time
from kfp_trainjob.contract.params import Object, decode, encode


@dataclass(frozen=True, kw_only=True)
class SweepSelectArguments(Arguments):
    higher_is_better: bool | None = argument(
        validators.switch,
        "The direction of the validation score. By default as the recipe, the Checkpointer or the "
        "name in `score.json` [says](experiments.md#sweeps). If nothing does, the sweep is "
        "refused.",
        default=None,
    )


@dataclass(frozen=True, kw_only=True)
class SweepPlanArguments(SweepSelectArguments):
    train = compile_time(
        "The arguments of `train`, as a dict. Each trial's values are added to its `params`."
    )
    max_parallel = compile_time("Jobs at a time: 2. It must be a constant.")
    site = compile_time("A `Site` or a site file, for all the steps.")

    space: Object = argument(
        search_space.check,
        'For each parameter a list of values, or a range such as `{"min": 1e-4, "max": 0.1, '
        '"log": True}`. A range of integers gives integers, unless it is as narrow as 0 to 1.',
        default={},
    )
    trials: int = argument(
        validators.natural,
        "How many different points to draw at random. By default the whole grid runs. The limit "
        "is 100.",
        default=0,
    )
    seed: int = argument(validators.natural, "The seed of the random search.", default=0)


@dataclass(frozen=True)
class Trial:
    """One point of the search, and after its job also its outcome: a `uri` or an `error`."""

    number: int
    params: Object
    needs_direction: bool = False  # Its score must say whether higher is better.
    uri: str = ""
    error: str = ""
    score: float | None = None

    def encode(self) -> str:
        """Return it as a string, in which KFP leaves the numbers as they are."""
        return encode(asdict(self), multiline=False)

    @classmethod
    def decode(cls, text: str) -> "Trial":
        return cls(**decode(text, "trial"))
