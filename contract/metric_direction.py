"""The one rule that says whether a higher or a lower value of a metric is better."""

import itertools
import re

from kfp_trainjob.contract.errors import UsageError

_HIGHER = """
    acc accuracy accuracies ap auc aucpr auprc aupr auroc bleu chrf correlation corr dice em
    f1 fbeta fscore hitrate iou jaccard kappa map mcc meteor miou mrr ndcg pearson pearsonr prauc
    precision psnr r2 recall reward rocauc rouge rougel rougelsum sacrebleu sensitivity spearman
    spearmanr specificity ssim tnr tpr winrate exactmatch averageprecision explainedvariance
"""
_LOWER = """
    bce bpb bpc brier ce cer crossentropy crps ece eer err error errors fid fnr fpr kid kl kld
    latency logloss loss losses lpips mae mape mase mlogloss merror mse msle nll perplexity ppl
    regret rmse rmsle smape ter wer
"""
_WORDS = {**dict.fromkeys(_HIGHER.split(), True), **dict.fromkeys(_LOWER.split(), False)}
# Each turns a metric into another one, whose direction the rest of the name does not give.
_TURNING = {"neg", "negative", "negated", "minus", "inverse", "inv", "drop", "gap", "delta", "diff"}
_TURNING |= {"difference", "change", "reduction", "improvement", "gain", "std", "stderr", "var"}
# Trackers put the split before the name, as in "val/loss".
_SPLITS = {"train", "training", "val", "valid", "validation", "dev", "eval", "test"}


def by_name(metric: str) -> bool | None:
    """Return whether higher is better, or None if the words of the name do not settle that."""
    # What follows the metric's own name is a class, as in "recall/strawberry".
    own = next((part for part in metric.split("/") if part.lower() not in _SPLITS), "")
    words = [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+", own)]
    if "".join(words).endswith("negativeloglikelihood"):
        return False
    # Neighbours are tried together too: "f1", "R2", "mAP" and "exact_match" are two words each.
    pairs = ["".join(pair) for pair in itertools.pairwise(words)]
    found = {_WORDS[word] for word in [*words, *pairs] if word in _WORDS}
    return found.pop() if len(found) == 1 and not _TURNING.intersection(words) else None


def settle(
    metric: str,
    higher_is_better: bool | None = None,
    *,
    has_at_least: bool = False,
    has_at_most: bool = False,
) -> bool:
    """Return the direction from the user's setting, else the name, else a lone threshold."""
    if higher_is_better is not None:
        return higher_is_better
    named = by_name(metric)
    implied = has_at_least if has_at_least != has_at_most else None
    if named is None and implied is not None:
        return implied
    if named is None:
        raise UsageError(
            f"The name {metric!r} does not say whether a higher or a lower value is better.",
            fix="Set higher_is_better to True or False.",
        )
    if implied is not None and implied != named:
        given, other = ("at_least", "at_most") if implied else ("at_most", "at_least")
        raise UsageError(
            f"By its name, a {'higher' if named else 'lower'} {metric} is better, and {given} "
            "alone says the opposite.",
            fix=f"Use {other}, or set higher_is_better.",
        )
    return named
