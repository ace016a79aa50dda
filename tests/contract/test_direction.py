import pytest

from kfp_trainjob.contract import metric_direction
from kfp_trainjob.contract.errors import UsageError
from messages import refused

LOWER = "loss val_loss valLoss val/loss wer CER test_mape RMSE nll fid logloss log_loss top1err"
LOWER += " top5Error perplexity mae_days error_rate cross_entropy negative_log_likelihood"
HIGHER = "accuracy top1acc top5_accuracy macro_f1 F1Score roc_auc AUROC mAP mAP50 r2 bleu4 rougeL"
HIGHER += " exact_match recall/strawberry f1/terrier f1/blossom recall/error eval/precision/loss"
UNKNOWN = "score power lossless terror glossary support/error neg_log_loss accuracy_drop acc_loss"


@pytest.mark.parametrize(("names", "expected"), [(LOWER, False), (HIGHER, True), (UNKNOWN, None)])
def test_only_whole_words_of_the_metrics_own_name_count(names, expected):
    assert {name: metric_direction.by_name(name) for name in names.split()} == dict.fromkeys(
        names.split(), expected
    )


@pytest.mark.parametrize(
    ("metric", "given", "expected"),
    [
        ("loss", {"higher_is_better": True, "has_at_most": True}, True),
        ("loss", {"has_at_least": True, "has_at_most": True}, False),
        ("power", {"has_at_least": True}, True),
        ("power", {"has_at_most": True}, False),
    ],
)
def test_the_setting_comes_first_then_the_name_then_a_lone_threshold(metric, given, expected):
    assert metric_direction.settle(metric, **given) is expected


@pytest.mark.parametrize(
    ("metric", "given"),
    [
        ("power", {}),
        ("power", {"has_at_least": True, "has_at_most": True}),
        ("accuracy", {"has_at_most": True}),
        ("wer", {"has_at_least": True}),
    ],
)
def test_what_nothing_settles_or_what_contradicts_itself_is_refused(metric, given):
    with refused(UsageError, metric, "higher_is_better"):
        metric_direction.settle(metric, **given)
