import pytest
from hypothesis import given
from hypothesis import strategies as st

from helpers import ROOT, write
from kfp_trainjob import Error
from kfp_trainjob.components import Site
from kfp_trainjob.components.config.site import from_settings
from kfp_trainjob.components.steps.common.context import Context
from kfp_trainjob.contract import params
from kfp_trainjob.contract.errors import UsageError
from messages import UPGRADE, refused, suggests

GOLDEN = ROOT / "tests" / "golden" / "site-v1.toml"


def test_the_golden_site_file_opens_and_survives_compiling():
    site = Site.load(GOLDEN)
    assert (site.storage, site.lease_seconds) == ("s3://models/team-a", 120)
    assert (site.s3["secret"], site.env) == ("mlpipeline-minio-artifact", {"NCCL_DEBUG": "WARN"})
    assert (site.timeout, site.mounts["/data"]["read_only"]) == (12 * 3600, True)
    assert (
        from_settings(params.decode(params.encode(params.plain(vars(site), "site")), "site"))
        == site
    )


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_a_file_as_people_save_it_reads_the_same(encoding, tmp_path):
    text = GOLDEN.read_text().replace("storage =", "Storage =").replace("[s3]", "[S3] # é")
    text = text.replace("lease_seconds", "lease-seconds")
    (tmp_path / "site.toml").write_text(text, encoding=encoding, newline="\r\n")
    assert Site.load(tmp_path / "site.toml") == Site.load(GOLDEN)


@pytest.mark.parametrize(
    ("text", "facts"),
    [
        ('storge = "x"', ["storge", suggests("storage")]),
        ('endpoint = "http://x"', ["endpoint", "[s3]"]),
        ('[s3]\nstorage = "x"', ["storage", "[s3]"]),
        ('[images]\nluncher = "x"', ["luncher", suggests("launcher")]),
        ('[s3]\nendpoint = "minio:9000"', ["s3.endpoint", "http://"]),
        ('lease_seconds = "5m"', ["lease_seconds", "5m"]),
        ("lease_seconds = 3", ["lease_seconds", 3, 10]),
        ('timeout = "soon"', ["timeout", "soon", "90m"]),
        ('mounts = { data = "pvc://a" }', ["mounts", "'data'", "/data"]),
        ('mounts = { "/dev/shm" = "pvc://a" }', ["mounts", "/dev/shm"]),
        ('mounts = { "/a" = "pvc://a/../b" }', ["mounts", "pvc://a/../b"]),
        ('patch.metadata.name = "x"', ["patch", "metadata.name"]),
        ('[api]\nurl = "http://x"', ["[api]", "url", "https://"]),
        ("storage: x", ["line 1"]),
        ("version = 2", ["version", 2, UPGRADE]),
        ("#" * 70_000, ["64 KiB"]),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_mistake_is_named(text, facts, tmp_path):
    with refused(UsageError, "site.toml", *facts):
        Site.load(write(tmp_path, "site.toml", text))


@pytest.mark.parametrize(
    "text",
    [
        'pip_index = "https://me:hunter2@example.com/simple"',
        'storage = "s3://me:hunter2@bucket"',
        '[s3]\nsecret_key = "hunter2"',
        '[api]\nurl = "https://x"\ntoken = "hunter2"',
        'secret_env = { TOKEN = "hf_hunter2" }',
    ],
)
def test_a_secret_value_is_refused_and_not_repeated(text, tmp_path):
    with refused(UsageError, "site.toml") as caught:
        Site.load(write(tmp_path, "site.toml", text))
    assert "hunter2" not in str(caught.value)


ANYTHING = st.recursive(
    st.booleans() | st.integers() | st.text(max_size=8),
    lambda v: st.lists(v, max_size=2) | st.dictionaries(st.sampled_from(["secret", "key"]), v),
    max_leaves=4,
)


@given(st.dictionaries(st.sampled_from(sorted(vars(Site()))), ANYTHING, max_size=2))
def test_any_settings_make_a_site_or_an_error_of_ours(settings):
    try:
        site = from_settings(settings)
    except Error:
        return
    assert from_settings(vars(site)).storage == site.storage


@pytest.mark.parametrize(
    ("compiled", "environ", "backend", "storage"),
    [
        ("pvc://c/x", {}, "kubernetes", "pvc://c/x"),
        (
            "pvc://c/x",
            {"KUBERNETES_SERVICE_HOST": "h", "BACKEND": "local"},
            "local",
            "kfp-trainjob-runs",
        ),
        ("s3://bucket/x", {"BACKEND": "local"}, "local", "s3://bucket/x"),
        ("s3://bucket/x", {"BACKEND": "local", "STORAGE": "/data"}, "local", "/data"),
        (
            "pvc://c/x",
            {"BACKEND": "kubernetes", "SITE": str(GOLDEN)},
            "kubernetes",
            "s3://models/team-a",
        ),
    ],
)
def test_run_overrides_what_was_compiled_in(compiled, environ, backend, storage):
    variables = {k if "_" in k else f"KFP_TRAINJOB_{k}": v for k, v in environ.items()}
    context = Context.read(params.encode({"storage": compiled}), variables)
    assert context.backend == backend
    assert str(context.storage).endswith(storage)
