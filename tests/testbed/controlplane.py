"""A real Kubernetes control plane: etcd, API server, controller manager and scheduler."""

import datetime
import ipaddress
import json
import secrets

import requests
import yaml
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from testbed import install
from testbed.servers import Server, free_ports, installed, until

TRAINER = "/apis/trainer.kubeflow.org/v1alpha1"
_CRDS = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"


def upstream(name):
    return yaml.load(installed(install.upstream_root() / name).read_text(), yaml.CSafeLoader)


def _without_prose(value):
    """Most of a CRD's size, which the API server would spend seconds on."""
    if isinstance(value, dict):
        kept = (k for k in value if k != "description" or not isinstance(value[k], str))
        return {key: _without_prose(value[key]) for key in kept}
    return list(map(_without_prose, value)) if isinstance(value, list) else value


class Client:
    """Shares no code with the launcher's client, so that one cannot hide the other's faults."""

    def __init__(self, url, token, certificate, identity=None):
        self.url, self.token, self.certificate = url, token, certificate
        self._session = requests.Session()
        self._session.cert = identity
        self._session.trust_env = False
        # Each stand-in holds some for its watches.
        self._session.mount("https://", requests.adapters.HTTPAdapter(pool_maxsize=50))

    def request(self, method, path, body=None, kind="application/json", stream=False, **query):
        bearer = {"Authorization": f"Bearer {self.token}"} if self.token else {}
        return self._session.request(
            method,
            self.url + path,
            params=query,
            data=None if body is None else json.dumps(body),
            headers={"Content-Type": kind, **bearer},
            verify=str(self.certificate) if self.certificate else True,
            stream=stream,
            timeout=(5, None if stream else 30),
        )

    def call(self, method, path, body=None, kind="application/json", **query):
        reply = self.request(method, path, body, kind, **query)
        if not reply.ok:
            raise requests.HTTPError(f"{method} {path}: {reply.text}", response=reply)
        return reply.json()

    def get(self, path):
        reply = self.request("GET", path)
        if reply.status_code == 404:
            return None
        reply.raise_for_status()
        return reply.json()

    def items(self, path, **query):
        return self.call("GET", path, **query)["items"]

    def create(self, path, body):
        return self.call("POST", path, body, fieldValidation="Strict")

    def patch(self, path, body, kind="merge"):
        return self.call("PATCH", path, body, f"application/{kind}-patch+json")

    def apply(self, path, body):
        kind = "application/apply-patch+yaml"
        options = {"fieldManager": "tests", "force": "true", "fieldValidation": "Strict"}
        return self.call("PATCH", path, body, kind, **options)

    def delete(self, path, **options):
        return self.request("DELETE", path, {"propagationPolicy": "Background", **options})

    def write_kubeconfig(self, path, token=None, namespace="default", url=None):
        cluster = {"server": url or self.url}
        if self.certificate:
            cluster["certificate-authority"] = str(self.certificate)
        context = {"cluster": "test", "user": "test", "namespace": namespace}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "test",
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": "test", "user": {"token": token or self.token}}],
            "contexts": [{"name": "test", "context": context}],
        }
        path.with_suffix(".new").write_text(yaml.safe_dump(config))
        return path.with_suffix(".new").replace(path)


class ControlPlane:
    def __init__(self, folder):
        self.certificate, self.key = self_signed(folder)
        etcd, peer, port = free_ports(3)
        self.admin = Client(f"https://127.0.0.1:{port}", secrets.token_hex(), self.certificate)
        (folder / "tokens").write_text(f"{self.admin.token},admin,admin,system:masters\n")
        kubeconfig = self.admin.write_kubeconfig(folder / "kubeconfig")
        self._servers = []
        etcd, peer = f"http://127.0.0.1:{etcd}", f"http://127.0.0.1:{peer}"

        def start(name, **flags):
            options = [f"--{flag.replace('_', '-')}={value}" for flag, value in flags.items()]
            self._servers.append(Server(folder, name, *options))
            return self._servers[-1]

        start(
            "etcd",
            data_dir=folder / "etcd",
            unsafe_no_fsync="true",
            listen_client_urls=etcd,
            advertise_client_urls=etcd,
            listen_peer_urls=peer,
            initial_advertise_peer_urls=peer,
            initial_cluster=f"default={peer}",
        )
        self.api_server = start(
            "kube-apiserver",
            etcd_servers=etcd,
            secure_port=port,
            bind_address="127.0.0.1",
            advertise_address="127.0.0.1",
            endpoint_reconciler_type="none",
            tls_cert_file=self.certificate,
            tls_private_key_file=self.key,
            token_auth_file=folder / "tokens",
            authorization_mode="RBAC",
            enable_admission_plugins="OwnerReferencesPermissionEnforcement",
            service_account_issuer=self.admin.url,
            service_account_key_file=self.key,
            service_account_signing_key_file=self.key,
            service_cluster_ip_range="10.96.0.0/24",
            kubelet_preferred_address_types="InternalIP",
            kubelet_certificate_authority=self.certificate,
        )
        self.wait_for("/readyz")
        common = {"kubeconfig": kubeconfig, "leader_elect": "false", "secure_port": 0}

        def start_controllers():
            self.manager = start(
                "kube-controller-manager",
                service_account_private_key_file=self.key,
                root_ca_file=self.certificate,
                # A volume or claim that loses a race with its finalizer waits for the next sync.
                pvclaimbinder_sync_period="500ms",
                flex_volume_plugin_dir=folder / "flexvolume",
                **common,
            )
            start("kube-scheduler", **common)
            self.wait_for("/api/v1/namespaces/default/serviceaccounts/default")

        # Left to the caller: a garbage collector that starts after the CRDs knows them at once.
        self.start_controllers = start_controllers

    def wait_for(self, path):
        def answers():
            for server in self._servers:
                server.check_alive()
            try:
                return self.admin.request("GET", path).ok
            except requests.RequestException:
                return False

        until(answers, 90, what=path)

    def install_crd(self, name):
        self.serve(upstream(f"crds/{name}"))

    def serve(self, crd):
        if not self.admin.get(f"{_CRDS}/{crd['metadata']['name']}"):
            self.admin.create(_CRDS, _without_prose(crd))
        version = next(v["name"] for v in crd["spec"]["versions"] if v["storage"])
        root, plural = f"/apis/{crd['spec']['group']}/{version}", crd["spec"]["names"]["plural"]
        self.wait_for(f"{root}/{plural}")
        until(lambda: f'"{plural}"' in self.admin.request("GET", root).text)

    def remove_crd(self, name):
        path = f"{_CRDS}/{name}"
        self.admin.delete(path)
        until(lambda: not self.admin.get(path))

    def install_trainer(self, tag):
        for plural in ("trainingruntimes", "clustertrainingruntimes", "trainjobs"):
            self.install_crd(f"trainer-{tag}/trainer.kubeflow.org_{plural}.yaml")
        until(lambda: '.TrainJob"' in self.admin.request("GET", f"/openapi/v3{TRAINER}").text)
        source = "v2.0.0" if tag < "v2.2" else "v2.3.0"
        runtime = upstream(f"runtimes/trainer-{source}/torch_distributed.yaml")
        self.admin.create(f"{TRAINER}/clustertrainingruntimes", runtime)

    def stop(self):
        for server in reversed(self._servers):
            server.stop()


def self_signed(folder):
    """One key pair serves the API, the stand-in kubelet and the signing of tokens."""
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "127.0.0.1")])
    now, day = datetime.datetime.now(datetime.timezone.utc), datetime.timedelta(days=1)
    address = x509.IPAddress(ipaddress.ip_address("127.0.0.1"))
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
        .add_extension(x509.SubjectAlternativeName([address]), critical=False)
        .add_extension(x509.BasicConstraints(ca=True, path_length=None), critical=True)
        .sign(key, hashes.SHA256())
    )
    pem, plain = serialization.Encoding.PEM, serialization.PrivateFormat.TraditionalOpenSSL
    (folder / "tls.crt").write_bytes(certificate.public_bytes(pem))
    (folder / "tls.key").write_bytes(key.private_bytes(pem, plain, serialization.NoEncryption()))
    return folder / "tls.crt", folder / "tls.key"
