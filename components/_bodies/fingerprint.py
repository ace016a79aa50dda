"""Decides whether anything has changed since the last finished retraining for an alias."""

import json

from kfp_trainjob import __version__
from kfp_trainjob.components._bodies import Step
from kfp_trainjob.contract import records, uris
from kfp_trainjob.contract.errors import UsageError
from kfp_trainjob.contract.log import count, say, size
from kfp_trainjob.storage import fingerprint, retrainings
from kfp_trainjob.storage.aliases import Alias
from kfp_trainjob.storage.checkpoints import Committed
from kfp_trainjob.storage.store import open_store


def run(step: Step) -> tuple[bool, str, str]:
    arguments, home = step.arguments, step.context.storage
    locations = [uris.parse(uri) for uri in arguments.get("data", []) if uri]
    for location in locations:
        if f"{home}/".startswith(f"{str(location).rstrip('/')}/"):
            raise UsageError(
                f"The data at {location} holds the storage, so every run would change it.",
                fix="Name the data's own folder.",
            )
    for uri, location in zip(filter(None, arguments.get("data", [])), locations, strict=True):
        if location.scheme == "folder" and not uri.startswith(("/", "~", "file:")):
            say(f"note: The job runs in another folder, so its code must read {uri} as {location}")
    data = fingerprint.take(locations)
    if locations:
        say(f"The data is {count(data.files, 'file')}, {size(data.size)}: {data.digest}")
    # A built-in recipe's code is this package's.
    code = [arguments.get("code"), step.context.site.images.get("runtime"), __version__]
    now = {"code": records.digest_of(code), "data": data.digest}
    now["parameters"] = records.digest_of(arguments["settings"])

    storage = open_store(str(home))
    last = retrainings.of(storage, arguments["alias"]).last()
    changed = [name for name in now if last and last["fingerprint"].get(name) != now[name]]
    if last is None:
        say("Training: this is the first run.")
    elif changed:
        say(f"Training: the {' and the '.join(changed)} changed since {last['created']}.")
    elif arguments.get("force"):
        say("Training: nothing has changed, but force is set.")
    else:
        say(f"Not training: code, parameters and data are those of the run of {last['created']}.")
        return False, json.dumps(now), ""

    alias, start = Alias.named(storage, arguments["alias"]), ""
    if arguments.get("warm_start", True) and (move := alias.last()):
        # The export itself, since the alias may move while the job waits in a queue.
        start = Committed.named_by(alias, move).store.uri
    say(f"It starts from {f'{alias.name}: {start}' if start else 'scratch'}")
    return True, json.dumps(now), start
