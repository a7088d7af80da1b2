"""From each platform's variables to one connection. Nothing is contacted here."""

import json

import pytest

from modelstage import ModelstageError
from modelstage.options import Options
from modelstage.status.progress import Progress
from modelstage.stores.factory import open_store
from modelstage.stores.s3.hosts import is_aws
from modelstage.stores.s3.settings import resolve_connection
from modelstage.stores.sources import parse_source
from testbed.checkpoints import write_files


def connection(**options):
    return resolve_connection(Options.read(options))


def test_endpoints_are_taken_in_the_documented_order(home, setenv):
    names = ["AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_S3_ENDPOINT", "S3_ENDPOINT"]
    names += ["RUNAI_STREAMER_S3_ENDPOINT"]
    profile = b"[default]\nendpoint_url = http://profile.test\n"
    services = b"services = mine\n[services mine]\ns3 =\n  endpoint_url = http://services.test\n"
    write_files({".aws/config": profile + services}, home)
    setenv({name: f"http://v{number}.test" for number, name in enumerate(names)})
    setenv({"STORAGE_CONFIG": json.dumps({"type": "s3", "endpoint_url": "http://kserve.test"})})

    assert connection(endpoint_url="http://flag.test").endpoint == "http://flag.test"
    assert connection().endpoint == "http://kserve.test"
    setenv({"STORAGE_CONFIG": ""})
    for number, name in enumerate(names):
        assert connection().endpoint == f"http://v{number}.test"
        setenv({name: " \n"})
    assert connection().endpoint == "http://services.test"
    write_files({".aws/config": profile}, home)
    assert connection().endpoint == "http://profile.test"
    write_files({".aws/config": b""}, home)
    assert (connection().endpoint, connection().region) == (None, "us-east-1")


@pytest.mark.parametrize(
    ("text", "https", "endpoint"),
    [
        ("s3.test:9000", "", "https://s3.test:9000"),
        ("s3.test:9000", "0", "http://s3.test:9000"),
        ("https://s3.test", "0", "https://s3.test"),
        (" 'http://s3.test/'\r\n", "", "http://s3.test"),
        ("HTTPS://S3.Test:443/Gateway/s3/", "", "https://s3.test/Gateway/s3"),
        ("http://[::1]:9000", "", "http://[::1]:9000"),
    ],
)
def test_an_endpoint_may_be_written_loosely(setenv, text, https, endpoint):
    setenv({"S3_ENDPOINT": text, "S3_USE_HTTPS": https})
    assert connection().endpoint == endpoint


@pytest.mark.parametrize(
    ("host", "region"),
    [
        ("s3.amazonaws.com", "eu-north-1"),
        ("s3.us-east-2.amazonaws.com", "us-east-2"),
        ("s3-us-gov-west-1.amazonaws.com", "us-gov-west-1"),
    ],
)
def test_an_aws_address_is_left_to_the_region_so_that_it_follows_a_correction(setenv, host, region):
    setenv({"AWS_S3_ENDPOINT": f"https://{host}/", "AWS_DEFAULT_REGION": "eu-north-1"})
    assert (connection().endpoint, connection().region) == (None, region)


@pytest.mark.parametrize("host", ["s3-fips.us-east-1", "s3-accelerate", "bucket.vpce-1.s3.us-east-1.vpce"])
def test_a_special_aws_address_is_kept(host):
    assert connection(endpoint_url=f"{host}.amazonaws.com").endpoint == f"https://{host}.amazonaws.com"


def test_an_unknown_word_in_an_sdk_switch_means_off(setenv):
    setenv({"AWS_USE_FIPS_ENDPOINT": "disabled", "AWS_USE_DUALSTACK_ENDPOINT": "disabled"})
    assert not connection().fips
    assert not connection().dual_stack


def test_kserves_storage_config_wins_over_variables_and_its_override_over_it(setenv):
    config = {"type": "s3", "endpoint_url": "http://a.test", "region": "one", "anonymous": True}
    setenv({"AWS_REGION": "other", "STORAGE_CONFIG": json.dumps(config)})
    setenv({"STORAGE_OVERRIDE_CONFIG": '{"endpoint_url": "http://b.test"}', "S3_USER_VIRTUAL_BUCKET": "true"})
    found = connection()
    assert (found.endpoint, found.region) == ("http://b.test", "one")
    assert (found.anonymous, found.addressing) == (True, "virtual")


def test_kserves_anonymous_switch_is_followed(setenv):
    assert not connection().anonymous
    setenv({"awsAnonymousCredential": "True"})
    assert connection().anonymous


@pytest.mark.parametrize(
    ("name", "value", "fact"),
    [
        ("AWS_ENDPOINT_URL", "ftp://s3.test", "AWS_ENDPOINT_URL"),
        ("AWS_ENDPOINT_URL", "http://s3.test:port", "not an http or https URL"),
        ("AWS_ENDPOINT_URL", "http://my_minio:9000", "underscore"),
        ("AWS_ENDPOINT_URL", "https://me:hunter2-secret@s3.test", "user name"),
        ("AWS_REGION", "US East (Ohio)", "not a region"),
        ("AWS_PROFILE", "absent", "absent"),
        ("AWS_CA_BUNDLE", "/absent.pem", "/absent.pem"),
        ("AWS_CA_BUNDLE", "/dev/null", "no valid certificate"),
        ("S3_VERIFY_SSL", "sometimes", "S3_VERIFY_SSL"),
        ("STORAGE_CONFIG", '{"secret_access_key": "hunter2-secret"', "STORAGE_CONFIG"),
        ("CONFIDENTIAL_ENABLED", "true", "encrypted weights"),
    ],
)
def test_a_bad_setting_is_refused_by_name(setenv, name, value, fact):
    setenv({name: value})
    with pytest.raises(ModelstageError, match=f"^bad_setting: .*{fact}") as caught:
        connection()
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize(
    "profile",
    [
        b"use_fips_endpoint = true\nuse_dualstack_endpoint = True",
        b"use_fips_endpoint = true\ns3 =\n  use_dualstack_endpoint = true",
    ],
)
def test_fips_and_dual_stack_come_from_the_profile(home, setenv, profile):
    write_files({".aws/config": b"[default]\n" + profile}, home)
    assert connection().url == "https://s3-fips.dualstack.us-east-1.amazonaws.com"
    setenv({"AWS_USE_DUALSTACK_ENDPOINT": "false"})
    assert connection().url == "https://s3-fips.us-east-1.amazonaws.com"
    with pytest.raises(ModelstageError, match=r"^bad_setting: FIPS is asked for"):
        connection(endpoint_url="s3.test")


@pytest.mark.parametrize(
    "endpoint",
    [
        "https://minio.test",
        "https://non-fips.test",
        "https://minio.test/s3-fips.us-east-1.amazonaws.com",
        "http://s3-fips.us-east-1.amazonaws.com",
        "https://s3-fips.us-east-1.amazonaws.com.test",
        "https://bucket.vpce-1.s3.us-east-1.vpce.amazonaws.com",
    ],
)
def test_fips_is_not_given_up_for_an_endpoint_whether_set_here_or_staged_elsewhere(setenv, endpoint):
    staged = connection(endpoint_url=endpoint)
    setenv({"AWS_USE_FIPS_ENDPOINT": "true"})
    with pytest.raises(ModelstageError, match=r"^bad_setting.*AWS_USE_FIPS_ENDPOINT=false"):
        connection(endpoint_url=endpoint)
    with pytest.raises(ModelstageError, match=r"^bad_setting: FIPS"):
        open_store(parse_source("s3://models/model"), staged, 1, Progress())


@pytest.mark.parametrize(
    "host", ["s3-fips.us-east-1", "s3-fips.dualstack.us-gov-west-1", "bucket.vpce-1.s3-fips.us-east-1.vpce"]
)
def test_a_fips_endpoint_meets_the_wish_for_fips(setenv, host):
    setenv({"AWS_USE_FIPS_ENDPOINT": "true"})
    assert connection(endpoint_url=f"{host}.amazonaws.com").url == f"https://{host}.amazonaws.com"


@pytest.mark.parametrize(
    ("host", "aws"),
    [("s3-accelerate", True), ("s3.dualstack.eu-west-1", True), ("s3-gateway-1.us-east-1.elb", False)],
)
def test_a_load_balancer_in_awss_domain_is_not_taken_for_aws(host, aws):
    assert is_aws(connection(endpoint_url=f"{host}.amazonaws.com")) == aws
