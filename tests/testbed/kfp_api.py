"""Stands in for KFP's API server, as its source behaves for uploads, runs and recurring runs."""

import datetime
import email
import itertools
import json
import re
import threading
import traceback
import uuid
from urllib.parse import parse_qsl, urlsplit

import yaml

from testbed import kfp_releases, robfig, web
from testbed.swagger import Swagger

LOGIN_PAGE, REDIRECT = "login page", "redirect"
SLOW = "slow"  # The UI gives the API server a second for its health.
_CODES = {400: 3, 401: 16, 403: 7, 404: 5, 409: 6, 500: 13, 503: 14}
_TYPES = {"STRING": str, "BOOLEAN": bool, "LIST": list, "STRUCT": dict}


class Failure(Exception):
    pass


class KfpApi:
    """`faults` maps an operation to what happens at its next calls: a status, or a misbehaviour."""

    def __init__(self, *, multi_user=False, token=None, cookie=None, context=None):
        self.multi_user, self.token, self.cookie = multi_user, token, cookie
        self.page_size, self.profiles = 200, {"team-a"}
        self.release, self.is_ui, self.account = "2.17.0", False, None
        self.pipelines, self.versions, self.experiments = {}, {}, {}
        self.schedules, self.runs, self.files = {}, {}, {}
        self.faults, self.calls, self.errors = {}, [], []
        self.active_counts = []  # After each call, for the most active schedules of any name.
        self.on_run = lambda run: run.update(state="SUCCEEDED")
        self._swagger, self._lock, self._ticks = Swagger(), threading.Lock(), itertools.count()
        api = self

        class Handler(web.Handler):
            def do_GET(self):
                api._serve(self)

            do_POST = do_DELETE = do_GET

        self._server = web.serve(Handler, context)
        self.url = f"http{'s' * bool(context)}://127.0.0.1:{self._server.server_port}/pipeline"

    def stop(self):
        self._server.shutdown()
        self._server.server_close()

    def active(self):
        return [each for each in self.schedules.values() if each["status"] == "ENABLED"]

    def _serve(self, request):
        url = urlsplit(request.path)
        content = request.rfile.read(int(request.headers.get("Content-Length", 0)))
        operation, values = self._swagger.operation(
            request.command, url.path.removeprefix("/pipeline")
        )
        name = operation["operationId"].rpartition("_")[2] if operation else ""
        with self._lock:
            self.calls.append(name)
            fault = self.faults[name].pop(0) if self.faults.get(name) else None
        if callable(fault):
            fault = fault()
        if fault == web.HANG_UP:
            request.close_connection = True
            return
        headers, status = {"Content-Type": "application/json"}, 200
        if fault in (LOGIN_PAGE, REDIRECT) or not url.path.startswith("/pipeline/"):
            text, headers = "<!DOCTYPE html><title>Log in</title>", {"Content-Type": "text/html"}
            if fault == REDIRECT:
                status, headers["Location"] = 302, "/dex/auth?state=private"
        else:
            query = dict(parse_qsl(url.query))
            with self._lock:
                status, body = self._answer(request, operation, name, values, query, content, fault)
                names = [each["display_name"] for each in self.active()]
                self.active_counts.append(max(map(names.count, names), default=0))
                text = json.dumps(body)
        if fault == web.LOSE_REPLY:
            request.close_connection = True
            return
        request.send_response(status)
        for header in {**headers, "Content-Length": len(text.encode())}.items():
            request.send_header(*header)
        request.end_headers()
        request.wfile.write(text.encode())

    def _answer(self, request, operation, name, values, query, content, fault):
        try:
            try:
                body, files = _read_body(request.headers, content)
                self._swagger.check_request(operation, query, body, files)
                self._authenticate(request.headers)
                if isinstance(fault, int):
                    raise Failure(fault, "Failed as the test asked")
                if (
                    name == "GetHealthz"
                ):  # It is written by hand, and departs from the Swagger file.
                    return 200, {"apiServerReady": False} if fault == SLOW else self._health()
                given = files or body
                status, reply = 200, getattr(self, name)(*values, *[given] * bool(given), **query)
            except Failure as failure:
                status, message = failure.args
                reply = {"code": _CODES[status], "message": message}
            self._swagger.check_reply(operation, status, reply)
        except Exception:
            self.errors.append(traceback.format_exc())
            return 500, {"code": 13, "message": "The stand-in broke"}
        if name == "UploadPipelineVersion" and status != 200:  # The real one departs from it here.
            reply = {"error_message": reply["message"], "error_details": reply["message"]}
        return status, reply

    def _authenticate(self, headers):
        by_token = self.token and headers.get("Authorization") == f"Bearer {self.token}"
        by_cookie = self.cookie and headers.get("Cookie") == self.cookie
        if (self.token or self.cookie) and not (by_token or by_cookie):
            raise Failure(401, "User identity is empty in the request header")

    def _scope(self, namespace, *, may_be_shared=False):
        if not self.multi_user:
            return ""
        if namespace not in self.profiles and (namespace or not may_be_shared):
            raise Failure(403 if namespace else 400, f"Not authorized in namespace {namespace!r}")
        return namespace

    def _add(self, table, key, fields):
        start = datetime.datetime(2026, 1, 1) + datetime.timedelta(seconds=next(self._ticks))
        made = {**fields, key: str(uuid.uuid4()), "created_at": f"{start.isoformat()}Z"}
        table[made[key]] = made
        return made

    def _page(self, field, items, page_token="", page_size="20", filter="", sort_by=""):
        assert sort_by in ("", "created_at desc")
        items = items[::-1] if sort_by else items
        for predicate in json.loads(filter or "{}").get("predicates", []):
            assert predicate["operation"] == 1
            key, value = predicate["key"], predicate["stringValue"]
            items = [
                e for e in items if e.get(key, e["display_name"] if key == "name" else "") == value
            ]
        start, size = int(page_token or 0), min(int(page_size), self.page_size)
        # Protobuf leaves out what is empty.
        reply = {field: items[start : start + size], "total_size": len(items)}
        reply["next_page_token"] = str(start + size) if start + size < len(items) else ""
        return {key: value for key, value in reply.items() if value}

    def _within(self, table, namespace):
        return [each for each in table.values() if each.get("namespace", "") == namespace]

    def _named(self, name, display_name=""):
        both = {"name": name, "display_name": display_name or name}
        return (
            both
            if kfp_releases.number(self.release) >= (2, 14)
            else {"display_name": display_name or name}
        )

    def _health(self):
        number = kfp_releases.number(self.release)
        # The images of the releases in between were built without their tag.
        tag = "unknown" if (2, 5) <= number < (2, 16) else self.release
        keys = (
            ("apiServerTagName", "pipelineStore") if self.is_ui else ("tag_name", "pipeline_store")
        )
        reply = {keys[0]: tag, "multi_user": self.multi_user}
        reply |= {keys[1]: "database"} if number >= (2, 14) else {}
        return reply | ({"apiServerReady": True} if self.is_ui else {})

    def ListPipelines(self, namespace="", **query):
        found = self._within(self.pipelines, self._scope(namespace, may_be_shared=True))
        return self._page("pipelines", found, **query)

    def CreatePipeline(self, body):
        namespace = self._scope(body.get("namespace", ""), may_be_shared=True)
        if any(e["display_name"] == body["name"] for e in self._within(self.pipelines, namespace)):
            raise Failure(409, f"The name {body['name']} already exists")
        fields = {**self._named(body["name"], body["display_name"]), "namespace": namespace}
        return self._add(self.pipelines, "pipeline_id", fields)

    def ListPipelineVersions(self, pipeline, **query):
        found = [each for each in self.versions.values() if each["pipeline_id"] == pipeline]
        return self._page("pipeline_versions", found, **query)

    def UploadPipelineVersion(self, files, pipelineid, name):
        filename, content = files["uploadfile"]
        spec, *_ = yaml.load_all(content, yaml.CSafeLoader)
        if pipelineid not in self.pipelines or not filename.endswith(".yaml"):
            raise Failure(400, "Failed to create a pipeline version")
        if not re.fullmatch("[a-z0-9][a-z0-9-]{0,127}", spec["pipelineInfo"]["name"]):
            raise Failure(
                400, "pipeline's name must contain only lowercase alphanumeric characters"
            )
        if any(
            (e["pipeline_id"], e["display_name"]) == (pipelineid, name)
            for e in self.versions.values()
        ):
            raise Failure(409, "Failed to create a pipeline version")
        fields = {**self._named(name), "pipeline_id": pipelineid}
        made = self._add(self.versions, "pipeline_version_id", fields)
        self.files[made["pipeline_version_id"]] = content
        return made

    def ListExperiments(self, namespace="", **query):
        return self._page(
            "experiments", self._within(self.experiments, self._scope(namespace)), **query
        )

    def CreateExperiment(self, body):
        namespace = self._scope(body.get("namespace", ""))
        if any(
            e["display_name"] == body["display_name"]
            for e in self._within(self.experiments, namespace)
        ):
            raise Failure(409, "The name already exists")
        return self._add(self.experiments, "experiment_id", {**body, "namespace": namespace})

    def _check_inputs(self, body):
        reference = body["pipeline_version_reference"]
        own = [k for k, e in self.versions.items() if e["pipeline_id"] == reference["pipeline_id"]]
        content = self.files[reference.get("pipeline_version_id") or own[-1]]
        spec, *platform = yaml.load_all(content, yaml.CSafeLoader)
        try:
            kfp_releases.pod_settings(platform, self.release)
        except ValueError as error:
            raise Failure(500, f"Failed to compile job: {error}") from error
        declared = spec["root"].get("inputDefinitions", {}).get("parameters", {})
        given = body["runtime_config"].get("parameters", {})
        for name in given.keys() | declared.keys():
            kind = _TYPES.get(declared.get(name, {}).get("parameterType"), int | float)
            fits = (
                isinstance(given[name], kind) if name in given else declared[name].get("isOptional")
            )
            if name not in declared or not fits:
                raise Failure(400, f"input parameter {name} does not fit the pipeline")
        return self.experiments[body["experiment_id"]]["namespace"]

    def CreateRun(self, body):
        self._check_inputs(body)
        run = self._add(self.runs, "run_id", {**body, "state": "PENDING"})
        threading.Thread(target=self.on_run, args=[run], daemon=True).start()
        return {**run}

    def GetRun(self, run):
        return {**self.runs[run]}

    def ListRuns(self, namespace="", **query):
        self._scope(namespace)
        return self._page("runs", list(self.runs.values()), **query)

    def ListRecurringRuns(self, namespace="", **query):
        found = self._within(self.schedules, self._scope(namespace))
        return self._page("recurringRuns", found, **query)

    def CreateRecurringRun(self, body):
        if not 1 <= int(body.get("max_concurrency", 0)) <= 10:
            raise Failure(
                400, "Max concurrency of a recurring run must be at least 1 and at most 10"
            )
        if timing := body["trigger"].get("cron_schedule"):
            try:
                robfig.Schedule(timing["cron"])
            except ValueError as error:
                raise Failure(400, f"Schedule cron is not a supported format: {error}") from error
        else:
            period = body["trigger"]["periodic_schedule"]
            period["interval_second"] = str(period["interval_second"])
        fields = {**body, "namespace": self._check_inputs(body), "status": f"{body['mode']}D"}
        fields["max_concurrency"] = str(body["max_concurrency"])
        is_pinned = body["pipeline_version_reference"].get("pipeline_version_id")
        is_ignored = (2, 14, 3) <= kfp_releases.number(self.release) < (2, 17)
        if is_pinned and (is_ignored or not body.get("service_account")):
            stock = "default-editor" if self.multi_user else "pipeline-runner"
            fields["service_account"] = self.account or stock
        if not body.get("no_catchup"):
            fields.pop("no_catchup", None)
        if not body["runtime_config"].get("parameters"):
            del fields["runtime_config"]
        return self._add(self.schedules, "recurring_run_id", fields)

    def _schedule(self, key):
        if key not in self.schedules:
            raise Failure(404, f"Job {key} not found")
        return self.schedules[key]

    def EnableRecurringRun(self, key):
        self._schedule(key).update(status="ENABLED", mode="ENABLE")
        return {}

    def DisableRecurringRun(self, key):
        self._schedule(key).update(status="DISABLED", mode="DISABLE")
        return {}

    def DeleteRecurringRun(self, key):
        del self.schedules[self._schedule(key)["recurring_run_id"]]
        for run in self.runs.values():  # Its ScheduledWorkflow owns their Workflows.
            if run.get("recurring_run_id") == key and run["state"] == "RUNNING":
                run["state"] = "FAILED"
        return {}


def _read_body(headers, content):
    kind = headers.get("Content-Type", "")
    if not kind.startswith("multipart/"):
        return json.loads(content or "null"), {}
    message = email.message_from_bytes(f"Content-Type: {kind}\r\n\r\n".encode() + content)
    return None, {
        part.get_param("name", header="content-disposition"): (
            part.get_filename(),
            part.get_payload(decode=True).decode(),
        )
        for part in message.get_payload()
    }
