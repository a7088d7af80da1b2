"""Turns the many conventions for naming a store into one Connection."""

import re
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import botocore.session
from botocore.exceptions import BotoCoreError
from msgspec import UNSET

from modelstage.errors import ModelstageError, Reason
from modelstage.options import Options, bool_variable
from modelstage.status.logs import log
from modelstage.stores import kserve
from modelstage.stores.location import Connection
from modelstage.stores.s3.hosts import private_certificates
from modelstage.system.environment import tidy_environment, variable

ENDPOINT_VARIABLES = (
    "AWS_ENDPOINT_URL_S3",
    "AWS_ENDPOINT_URL",
    "AWS_S3_ENDPOINT",
    "S3_ENDPOINT",
    "RUNAI_STREAMER_S3_ENDPOINT",
)
_AWS_ENDPOINT = re.compile(r"https://s3([.-](?P<region>[a-z]{2}(-[a-z]+)+-\d+))?\.amazonaws\.com")
_FIPS_ENDPOINT = re.compile(r"https://([\w.-]+\.)?s3[\w-]*-fips[.-][\w.-]+\.amazonaws\.com(:\d+)?(/|$)")
_TRUE = ("1", "true")


class Profile:
    """The active profile of the AWS config file, as it is on disk now."""

    def __init__(self) -> None:
        tidy_environment()
        session = botocore.session.Session()
        try:
            self._values = session.get_scoped_config()
            self._services = session.full_config.get("services", {}).get(self._values.get("services"), {})
        except BotoCoreError as error:
            raise ModelstageError(
                Reason.BAD_SETTING, f"{error}.", "Check AWS_PROFILE and the AWS config and credentials files."
            ) from None

    def get(self, name: str) -> Any:
        return self._values.get(name)

    def s3(self, name: str) -> Any:
        section = self._values.get("s3")
        return section.get(name) if isinstance(section, dict) else None

    def service_endpoint(self, service: str) -> str | None:
        section = self._services.get(service)
        return section.get("endpoint_url") if isinstance(section, dict) else None


def resolve_connection(options: Options) -> Connection:
    """The settings before the store has been asked. docs/configuration.md gives the order."""
    kserve.refuse_confidential_models()
    profile, storage = Profile(), kserve.storage_config()
    endpoint = _endpoint(options, storage, profile)
    region = options.region or storage.get("region") or variable("AWS_REGION", "AWS_DEFAULT_REGION")
    if aws := _AWS_ENDPOINT.fullmatch(endpoint or ""):
        # Each of these reaches only one region. Left to the region, the address follows a correction.
        endpoint, region = None, aws["region"] or region
    region = region or profile.get("region") or "us-east-1"
    if not is_region(region):
        raise ModelstageError(
            Reason.BAD_SETTING, f"{region!r} is not a region name.", "Correct it, or leave it unset."
        )
    tls = endpoint is None or endpoint.startswith("https:")
    if tls and verification_is_off():
        log.warning(
            "tls_verification_stays_on",
            message="The streamer cannot skip certificate checks. For a private CA, pass --ca-bundle.",
        )
    refuse_unless_fips(endpoint)
    return Connection(
        endpoint=endpoint,
        region=region,
        addressing=_addressing(options, profile),
        anonymous=options.anonymous
        or storage.get("anonymous", "").lower() in _TRUE
        or bool(bool_variable("awsAnonymousCredential") or bool_variable("RUNAI_STREAMER_S3_UNSIGNED")),
        ca=private_certificates(_bundles(options, storage, profile)) if tls else "",
        fips=(not endpoint and _is_on("use_fips_endpoint", profile)) or UNSET,
        dual_stack=(not endpoint and _is_on("use_dualstack_endpoint", profile)) or UNSET,
    )


def refuse_unless_fips(endpoint: str | None) -> None:
    """Both SDKs would use an endpoint as it is given, whatever else they are asked."""
    if endpoint and not _FIPS_ENDPOINT.match(endpoint) and _is_on("use_fips_endpoint", Profile()):
        raise ModelstageError(
            Reason.BAD_SETTING,
            f"FIPS is asked for, but {endpoint} is not one of AWS's FIPS endpoints.",
            "Set no endpoint, or a FIPS one. For a store that is not AWS, set AWS_USE_FIPS_ENDPOINT=false.",
        )


def verification_is_off() -> bool:
    wish = kserve.storage_config().get("verify_ssl")
    return wish.lower() not in _TRUE if wish else bool_variable("S3_VERIFY_SSL") is False


def is_region(text: str) -> bool:
    return bool(re.fullmatch(r"[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?", text)) and not text.isdecimal()


def _endpoint(options: Options, storage: dict[str, str], profile: Profile) -> str | None:
    places = {"--endpoint-url": options.endpoint_url, "STORAGE_CONFIG": storage.get("endpoint_url")}
    if not bool_variable("AWS_IGNORE_CONFIGURED_ENDPOINT_URLS"):
        places |= {name: variable(name) for name in ENDPOINT_VARIABLES}
        places["the AWS profile"] = profile.service_endpoint("s3") or profile.get("endpoint_url")
    return next((_normalise(text, place) for place, text in places.items() if text), None)


def _normalise(text: str, place: str) -> str:
    if "://" not in text:
        text = ("http://" if bool_variable("S3_USE_HTTPS") is False else "https://") + text
    if "@" in text or "?" in text:
        raise ModelstageError(
            Reason.BAD_SETTING,
            f"The endpoint in {place} has a user name or a query in it.",
            "Give only the address, and put keys in AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY.",
        )
    try:
        url = urlsplit(text)
        valid = url.scheme in ("http", "https") and url.port != 0
        valid = valid and bool(re.fullmatch(r"[a-z0-9.:-]+", url.hostname or ""))
    except ValueError:
        valid = False
    if not valid:
        raise ModelstageError(
            Reason.BAD_SETTING,
            f"The endpoint in {place}, {text!r}, is not an http or https URL.",
            "Write it as https://HOST[:PORT], with no underscore in the host name.",
        )
    # Signatures cover the Host header, from which some clients drop a default port and others do not.
    host = url.netloc.lower().removesuffix(":443" if url.scheme == "https" else ":80")
    return f"{url.scheme}://{host}{url.path.rstrip('/')}"


def _addressing(options: Options, profile: Profile) -> str:
    if options.addressing != "auto":
        return options.addressing
    for name in ("S3_USER_VIRTUAL_BUCKET", "RUNAI_STREAMER_S3_USE_VIRTUAL_ADDRESSING"):
        if (virtual := bool_variable(name)) is not None:
            return "virtual" if virtual else "path"
    style = profile.s3("addressing_style")
    return str(style) if style in ("path", "virtual") else "auto"


def _is_on(setting: str, profile: Profile) -> bool:
    """A switch of the AWS SDKs, from its variable, the profile's s3 section or the profile."""
    if chosen := variable(f"AWS_{setting.upper()}"):  # As in the SDKs, an unknown word is no error.
        return chosen.lower() in (*_TRUE, "yes", "on")
    return str(profile.s3(setting) or profile.get(setting)).lower() in _TRUE


def _bundles(options: Options, storage: dict[str, str], profile: Profile) -> list[Path]:
    in_variables = variable("AWS_CA_BUNDLE") or kserve.ca_bundle()
    named = storage.get("ca_bundle"), in_variables, profile.get("ca_bundle")
    return [*options.ca_bundle, *(Path(name).expanduser() for name in named if name)]
