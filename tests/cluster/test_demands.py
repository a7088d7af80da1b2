"""What the chart makes of the demands under `model`. Only helm is needed."""

import re
from pathlib import Path

import pytest

from modelstage import StagedModel
from modelstage.options import OPTION_NAMES, Options, flag_of, variable_of
from modelstage.policy import Policy
from modelstage.proof import prove
from testbed.checkpoints import checkpoint, write_files
from testbed.evidence import sealed
from testbed.process import modelstage
from testbed.signatures import key_pair
from tests.cluster.containers import options_of, variables_of
from tests.cluster.kube import CommandError, merged, only, render
from tests.cluster.platforms import as_pod
from tests.cluster.values import EVERYTHING, LEAST

pytestmark = pytest.mark.cluster

DIGEST = "sha256:" + "0123456789abcdef" * 4
KEYS = "/etc/modelstage/signed-by"
DEMANDS = ["expect_revision", "verify", "expect_digest", "signed_by", "signer"]
IN_A_SECRET = {"secret": "keys", "key": "a.pub"}


def pem(body):
    return f"-----BEGIN PUBLIC KEY-----\n{body}\n-----END PUBLIC KEY-----\n"


def pods(model, **changes):
    manifests = render(merged({"model": {"uri": "s3://models/llm"} | model}, changes))
    if "nodes" not in changes:
        return [only("Deployment", manifests)["spec"]["template"]]
    return [as_pod(manifests, index, "leader") for index in (0, 1)]


def containers(pod):
    return [*pod["spec"]["initContainers"], *pod["spec"]["containers"]]


def key_files(pod):
    """What the kubelet would write: the text of an annotation, or where else it comes from."""
    (volume,) = (each for each in pod["spec"]["volumes"] if each["name"] == "signed-by")
    files = {}
    for source in volume["projected"]["sources"]:
        ((kind, fields),) = source.items()
        (item,) = fields["items"]
        if kind == "downwardAPI":
            name = re.fullmatch(r"metadata\.annotations\['(.+)']", item["fieldRef"]["fieldPath"])[1]
            files[item["path"]] = {"pem": pod["metadata"]["annotations"][name]}
        else:
            files[item["path"]] = {kind: fields["name"], "key": item["key"]}
    return files


@pytest.mark.parametrize("mode", ["sidecar", "init"])
@pytest.mark.parametrize("group", [{}, {"nodes": 2}], ids=["deployment", "group"])
def test_every_container_gets_the_whole_demand_as_flags(mode, group):
    trusted = [{"configMap": "123", "key": "true"}, {"pem": pem("AAAA")}, IN_A_SECRET]
    signers = ("Example, Inc.", "*")
    model = {"verify": "require", "expectDigest": DIGEST, "signedBy": trusted, "signers": signers}
    for pod in pods(model, fetcher={"mode": mode}, **group):
        for container in containers(pod):
            options = options_of(container)
            assert (options.verify, options.expect_digest, options.signer) == ("require", DIGEST, signers)
            assert [key_files(pod)[str(path.relative_to(KEYS))] for path in options.signed_by] == trusted
            assert {"name": "signed-by", "mountPath": KEYS, "readOnly": True} in container["volumeMounts"]


def every_container(changes):
    """The fetcher, a server with a draft and adapters, and prefetch."""
    companions = {
        "adapters": {"uri": "s3://models/adapters"},
        "server": {"extraArgs": ["--speculative-config", '{"model": "s3://models/draft"}']},
        "nodeCache": {"existingClaim": "cache", "prefetch": {"enabled": True}},
    }
    manifests = render(merged(merged(LEAST, companions), changes))
    servers, prefetch = (only(kind, manifests)["spec"]["template"] for kind in ("Deployment", "DaemonSet"))
    return [*containers(servers), *prefetch["spec"]["containers"]]


def given_by(route, name, text):
    """The values that set an option by a flag or a variable."""
    variables = [{"name": variable_of(name), "value": text}]
    return {
        "flag": {"fetcher": {"extraArgs": [flag_of(name), text]}},
        "flag=": {"fetcher": {"extraArgs": [f"{flag_of(name)}={text}"]}},
        "variable": {"extraEnv": variables},
        "fetcher's variable": {"fetcher": {"extraEnv": variables}},
        "server's flag": {"server": {"extraArgs": [f"{flag_of(name)}={text}"]}},
        "server's variable": {"server": {"extraEnv": variables}},
    }[route]


@pytest.mark.parametrize("route", ["value", "flag", "variable", "fetcher's variable"])
@pytest.mark.parametrize(
    ("name", "key", "value", "text", "expected"),
    [
        ("expect_revision", "expectRevision", "01234567", "01234567", "01234567"),
        ("verify", "verify", "require", "require", "require"),
        ("expect_digest", "expectDigest", DIGEST, DIGEST, DIGEST),
        ("signed_by", "signedBy", [IN_A_SECRET], f"{KEYS}/0.pem", (Path(KEYS, "0.pem"),)),
        ("signer", "signers", ["Example"], "Example", ("Example",)),
    ],
    ids=DEMANDS,
)
def test_each_demand_reaches_every_container_however_it_is_given(route, name, key, value, text, expected):
    changes = {"model": {key: value}} if route == "value" else given_by(route, name, text)
    if name == "signer":
        changes = merged(changes, {"model": {"signedBy": [IN_A_SECRET]}})
    assert [getattr(options_of(each), name) for each in every_container(changes)] == [expected] * 3


@pytest.mark.parametrize("key", ["expectRevision", "verify", "expectDigest", "signedBy", "signers"])
@pytest.mark.parametrize("empty", ['""', '" "', "[]", '[""]', "null"])
def test_an_empty_demand_is_refused_by_name(key, empty):
    with pytest.raises(CommandError, match=f"model[./]{key}( is empty|[/':])"):
        render(LEAST, f"--set-json=model.{key}={empty}")


@pytest.mark.parametrize("route", ["flag", "flag=", "variable", "server's flag", "server's variable"])
@pytest.mark.parametrize("name", DEMANDS)
def test_so_is_an_empty_flag_or_variable(route, name):
    with pytest.raises(CommandError, match=f"an empty {flag_of(name)} in"):
        every_container(given_by(route, name, ""))


@pytest.mark.parametrize("route", ["flag", "variable", "server's flag", "server's variable"])
def test_no_flag_or_variable_overrules_a_demand(route):
    with pytest.raises(CommandError, match=r"model\.verify differs from the --verify"):
        every_container(given_by(route, "verify", "off") | {"model": {"verify": "require"}})


def test_so_is_an_empty_name_for_the_api_keys_secret():
    with pytest.raises(CommandError, match=r"server\.apiKey\.secret is empty"):
        render(LEAST, "--set=server.apiKey.secret=")


def test_a_demand_may_come_from_a_config_map():
    variable = {
        "name": "MODELSTAGE_EXPECT_DIGEST",
        "valueFrom": {"configMapKeyRef": {"name": "a", "key": "b"}},
    }
    changes = {"fetcher": {"extraEnv": [variable], "extraArgs": ["--exclude=a"]}}
    assert all(variable in each["env"] and "--exclude=a" in each["args"] for each in every_container(changes))


@pytest.mark.parametrize("changes", [{}, EVERYTHING], ids=["least", "everything"])
def test_the_charts_own_variables_are_options_and_none_is_empty(changes):
    for container in every_container(changes):
        ours = {name: text for name, text in variables_of(container).items() if "MODELSTAGE" in name}
        assert ours.keys() <= set(map(variable_of, OPTION_NAMES))
        assert all(ours.values())


def test_without_a_demand_there_is_none():
    (pod,) = pods({}, fetcher={"extraArgs": ["--exclude=*.txt"]})
    fetcher, server = containers(pod)
    assert fetcher["args"] == ["s3://models/llm", "/mnt/models", "--sidecar", "--exclude=*.txt"]
    assert server["args"] == ["/mnt/models", "--port=8000"]
    assert "signed-by" not in str(pod)


def test_every_container_has_the_store_and_its_cas_but_not_the_fetchers_credentials():
    variables = [{"name": name, "value": "a"} for name in ("AWS_ENDPOINT_URL", "AWS_SECRET_ACCESS_KEY")]
    fetcher = {"extraArgs": ["--ca-bundle", "/mnt/ca.crt"], "extraEnv": variables}
    found = every_container({"s3": EVERYTHING["s3"], "fetcher": fetcher})
    for container in found:
        options = options_of(container)
        store = (options.endpoint_url, options.region, options.addressing, options.anonymous)
        assert store == ("https://store.example:9000", "eu-west-1", "path", True)
        assert [str(path.parent) for path in options.ca_bundle] == ["/etc/modelstage/ca"] * 3 + ["/mnt"]
        assert {"name": "ca", "mountPath": "/etc/modelstage/ca", "readOnly": True} in container[
            "volumeMounts"
        ]
        assert variables[0] in container["env"]
    assert [variables[1] in each["env"] for each in found] == [True, False, True]


@pytest.mark.parametrize("value", ["off", False])
def test_off_means_off_although_yaml_reads_it_as_false(value):
    (pod,) = pods({"verify": value})
    assert [options_of(each).verify for each in containers(pod)] == ["off", "off"]


@pytest.mark.parametrize(
    ("model", "complaint"),
    [
        ({"verify": True}, "model.verify"),
        ({"expectDigest": DIGEST[:-1]}, "model.expectDigest"),
        ({"expectDigest": DIGEST.removeprefix("sha256:")}, "model.expectDigest"),
        ({"verify": False, "expectDigest": DIGEST}, "model.verify is off"),
        ({"verify": "off", "signedBy": [IN_A_SECRET]}, "model.verify is off"),
        ({"signers": ["Example"]}, "model.signedBy must have their CA"),
        ({"signers": [" "], "signedBy": [IN_A_SECRET]}, "model.signers"),
        ({"signedBy": [{}]}, "model.signedBy"),
        ({"signedBy": [{"secret": "keys"}]}, "model.signedBy"),
        ({"signedBy": [{"pem": pem("AAAA"), "secret": "keys", "key": "a.pub"}]}, "model.signedBy"),
        ({"signedBy": [{"pem": ""}]}, "is not PEM text"),
        ({"signedBy": [{"pem": "keys/release.pub"}]}, "use --set-file"),
    ],
)
def test_what_could_not_be_checked_is_not_rendered(model, complaint):
    with pytest.raises(CommandError, match=complaint):
        pods(model)


def test_a_private_key_is_refused_and_not_repeated(tmp_path):
    text = key_pair(tmp_path)[0].read_text()
    with pytest.raises(CommandError, match="holds a private key") as caught:
        pods({"signedBy": [{"pem": text}]})
    assert text.splitlines()[1] not in str(caught.value)


def test_an_inline_key_is_part_of_the_pod_template_so_a_new_one_replaces_the_pods():
    (old,), (new,) = (pods({"signedBy": [{"pem": pem(body)}]}) for body in ("AAAA", "BBBB"))
    assert old != new
    # Copied from a running pod, say.
    (kept,) = pods({"signedBy": [{"pem": pem("BBBB")}]}, podAnnotations=old["metadata"]["annotations"])
    assert kept == new


def test_names_and_keys_stay_text():
    text = 'a: "b" #c \\ {{ fail "d" }} <é> %s\n---\nkind: Secret'
    trusted = {"pem": f"  {text}\r\n{pem('AAAA')}"}
    (pod,) = pods({"signedBy": [trusted], "signers": [text, "$(AWS_SECRET_ACCESS_KEY)"]})
    assert key_files(pod) == {"0.pem": trusted}
    for container in containers(pod):
        assert container["args"][-2:] == [f"--signer={text}", "--signer=$$(AWS_SECRET_ACCESS_KEY)"]


@pytest.mark.parametrize("demand", [{"verify": "require"}, {"expectDigest": DIGEST}])
def test_under_a_demand_the_server_gets_the_fetchers_choice_of_files_and_no_other_flag(demand):
    flags = ["--exclude", "a", "--timeout", "7", "--exclude=b,c", "--include", "d", "--weights", "hf"]
    (pod,) = pods(demand, fetcher={"extraArgs": [*flags, "--ignore-index"]})
    fetcher, server = map(options_of, containers(pod))
    assert Policy.of(server) == Policy.of(fetcher)
    assert (server.exclude, server.ignore_index, server.timeout) == (("a", "b,c"), True, Options.timeout)


def test_the_server_accepts_what_the_fetcher_stages_of_a_signed_model(tmp_path):
    private, public = key_pair(tmp_path)
    source = write_files(sealed(checkpoint() | {"notes.json": b"{}"}, private), tmp_path / "source")
    model = {"uri": source.as_uri(), "signedBy": [{"pem": public.read_text()}]}
    (pod,) = pods(model, fetcher={"mode": "init", "extraArgs": ["--exclude", "notes.json"]})
    keys = write_files(
        {name: each["pem"].encode() for name, each in key_files(pod).items()}, tmp_path / "keys"
    )
    (fetcher, server), staged = containers(pod), tmp_path / "staged"

    arguments = [
        each.replace(KEYS, str(keys)).replace("/mnt/models", str(staged)) for each in fetcher["args"]
    ]
    result = modelstage("fetch", *arguments)

    assert result.code == 0, result
    server["args"] = [each.replace(KEYS, str(keys)) for each in server["args"]]
    policy = Policy.of(options_of(server))
    assert [demand.trusted for demand in policy.demands] == [public.read_text()]
    assert prove(StagedModel.open(staged), policy).evidence.signer
