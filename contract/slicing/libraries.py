"""What calls into Python's and the usual libraries do, by their full names."""

import re
import sys

GENERATORS = ("python", "numpy", "torch")
ANY = "any"  # In place of a generator, where it is not known which one a call uses.

_KNOWN = {"torch", "numpy", "pandas", "scipy", "sklearn", "torchvision", "safetensors", "PIL"}
_KNOWN |= {"yaml", "joblib", "builtins", *sys.stdlib_module_names}
# They show, log or send something, and change no value of the program's.
_OUTWARD = ["logging", "warnings", "time", "datetime", "pprint", "gc", "matplotlib", "seaborn"]
_OUTWARD += ["tqdm", "wandb", "mlflow", "comet_ml", "neptune", "clearml", "loguru", "rich"]
_OUTWARD += ["tensorboardX", "torch.utils.tensorboard", "builtins.print", "sys.stdout"]
_OUTWARD += ["sys.stderr", "torch.cuda", "torch.backends", "torch.set_num_threads", "torchinfo"]
_OUTWARD += ["torch.set_num_interop_threads", "torch.set_grad_enabled"]
_OUTWARD += ["torch.autograd.set_detect_anomaly", "torch.autograd.set_grad_enabled"]
_OUTWARD += ["torch.multiprocessing.set_start_method", "multiprocessing.set_start_method"]
_OUTWARD += ["atexit", "numpy.set_printoptions", "torch.set_printoptions", "pandas.set_option"]
_OUTWARD += ["torch.use_deterministic_algorithms", "torch.set_float32_matmul_precision"]
_OUTWARD += ["torch.distributed.is_available", "torch.distributed.is_initialized"]
_TRAINING = {"backward", "step", "fit", "partial_fit", "train", "apply_gradients", "minimize"}
_TRAINING |= {"train_on_batch", "value_and_grad", "grad", "GradientTape", "learn"}
# The rest of a job's own work, which a later step must not repeat either.
_WORK = ["subprocess", "os.system", "os.remove", "os.unlink", "os.rename", "os.replace"]
_WORK += ["shutil.rmtree", "shutil.move", "torch.distributed", "torch.multiprocessing.spawn"]
_WORK += ["json.dump", "pickle.dump", "joblib.dump", "kfp_trainjob.trainer.Checkpointer"]
_WORK += ["horovod", "deepspeed", "ray"]
_SAVING = {"save", "savez", "savez_compressed", "save_file", "save_model", "save_weights"}
_SAVING |= {"save_pretrained", "save_checkpoint", "push_to_hub"}
_SETTERS = {"set", "use", "enable", "disable", "register", "config", "configure", "putenv"}
_SETTERS |= {"setrecursionlimit", "setlocale", "seterr", "chdir", "addsitedir", "import", "dotenv"}
_SETTERS |= {"download"}
_MUTATORS = {"append", "extend", "insert", "pop", "popitem", "popleft", "remove", "clear", "sort"}
_MUTATORS |= {"reverse", "update", "setdefault", "add", "discard", "fill", "resize", "seek", "send"}
_MUTATORS |= {"read", "readline", "readlines", "fit", "partial_fit", "fit_transform", "register"}
_MUTATORS |= {"load_state_dict", "add_argument", "add_argument_group", "add_parser", "add_tokens"}
_MUTATORS |= {"add_mutually_exclusive_group", "add_subparsers", "add_special_tokens"}
_CHANGE_THEIR_FIRST = {"shuffle", "setattr", "delattr", "next", "heappush", "heappop", "heapify"}
_CHANGE_THEIR_FIRST |= {"insort", "copyto", "put", "putmask", "place", "fill_diagonal", "setitem"}
_OWN_GENERATORS = {"Generator", "default_rng", "RandomState", "Random", "SeedSequence", "PCG64"}
_TORCH_DRAWS = {"rand", "randn", "randint", "rand_like", "randn_like", "randint_like", "normal"}
_TORCH_DRAWS |= {"bernoulli", "multinomial", "poisson", "dropout"}
_DRAWING_METHODS = {"uniform_", "normal_", "random_", "bernoulli_", "exponential_", "bernoulli"}
_DRAWING_METHODS |= {"multinomial"}
_SPLITS = {"random_split": "torch", "randperm": "torch", "train_test_split": "numpy"}
_SPLITS |= {"permutation": "numpy", "shuffle": "numpy", "sample": "numpy", "resample": "numpy"}
STATE_ARGUMENTS = ("generator", "random_state", "seed", "rng")


def words(name: str) -> list[str]:
    return re.findall(r"[a-z0-9]+", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower())


def is_under(name: str, *prefixes: str) -> bool:
    return any(f"{name}.".startswith(f"{prefix}.") for prefix in prefixes)


def _last(name: str) -> str:
    return name.rpartition(".")[2]


def is_known(name: str) -> bool:
    return is_under(name, "kfp_trainjob") or name.partition(".")[0] in _KNOWN or is_outward(name)


def is_outward(name: str) -> bool:
    return is_under(name, *_OUTWARD)


def is_kfp(name: str) -> bool:
    """Return whether it defines or starts pipelines, which a job's image cannot do."""
    is_ours = is_under(name, "kfp_trainjob") and not is_under(name, "kfp_trainjob.trainer")
    return is_ours or is_under(name, "kfp", "kfp_server_api", "kfp_components")


def is_training(name: str) -> bool:
    return _last(name) in _TRAINING and not is_outward(name)


def is_work(name: str) -> bool:
    is_other = is_under(name, *_WORK) or _last(name) in _SAVING
    return is_training(name) or (is_other and not is_outward(name))


def is_setter(name: str) -> bool:
    """Return whether a library's function changes a setting or a registry of the whole process."""
    if is_under(name, "sys.path", "sys.modules", "sys.argv", "os.environ"):
        return changes_receiver(_last(name))
    return bool(_SETTERS.intersection(words(_last(name)))) and name != "builtins.set"


def sets_and_returns(name: str) -> bool:
    """Return whether a setter counts although its result is used. `get_config()` does not."""
    return is_under(name, "os", "sys") or words(_last(name))[:1] in (["set"], ["register"])


def changes_receiver(method: str) -> bool:
    return method in _MUTATORS or (method.endswith("_") and not method.endswith("__"))


def changes_first_argument(name: str) -> bool:
    if name == "sklearn.utils.shuffle":
        return False
    return _last(name) in _CHANGE_THEIR_FIRST or _last(name).endswith("_")


def makes_generator(name: str) -> bool:
    return _last(name) in _OWN_GENERATORS


def _generator_of(name: str) -> str:
    for prefix, generator in (("random", "python"), ("numpy.random", "numpy"), ("torch", "torch")):
        if is_under(name, prefix):
            return generator
    return ""


def seeds(name: str) -> str:
    """Return the global generator that a function seeds, if any."""
    is_seed = "seed" in words(_last(name)) and _last(name) != "initial_seed"
    is_state = _last(name) in ("setstate", "set_state", "set_rng_state") and _generator_of(name)
    if makes_generator(name) or is_under(name, "torch.cuda") or not (is_seed or is_state):
        return ""
    return _generator_of(name) or ANY


def splits(name: str) -> str:
    """Return the global generator with which a function orders or picks examples, if any."""
    if _last(name) not in _SPLITS:
        return ""
    return _generator_of(name) or _SPLITS[_last(name)]


def draws(name: str) -> str:
    """Return the global generator that a function draws from for certain, if any."""
    generator, last = _generator_of(name), _last(name)
    if makes_generator(name) or last in ("getstate", "get_state"):
        return ""
    if generator == "torch" or name.startswith("."):
        is_draw = last in _DRAWING_METHODS or (generator and last in _TORCH_DRAWS)
        return "torch" if is_draw else ""
    is_synthetic = is_under(name, "sklearn.datasets") and words(last)[:1] == ["make"]
    return "numpy" if is_synthetic else generator


def may_draw(name: str) -> str:
    """Return the global generator that a function might draw from, as a new layer does."""
    if is_under(name, "torch.nn", "torch.distributions", "torchvision.models"):
        return "torch"
    if is_under(name, "sklearn", "scipy"):
        return "numpy"
    return "" if is_known(name) else ANY
