"""From what huggingface_hub raised, to a named failure with its remedy."""

import json
import socket
import ssl

from huggingface_hub import errors

from modelstage.errors import ModelstageError, Reason, as_failure, file_limit_failure
from modelstage.stores.hub.repository import Repository
from modelstage.stores.statuses import explain_status, stated_wait

_LOG_IN = "set HF_TOKEN or run `hf auth login`"
_CHECK_ENDPOINT = "Check HF_ENDPOINT, and any proxy."


def explain(error: Exception, repository: Repository, uri: str) -> ModelstageError:
    """It never quotes the library, whose messages hold signed addresses."""
    if isinstance(error, ModelstageError):
        return error
    failed = f"Could not read {uri} at {repository.endpoint}"
    if isinstance(error, errors.HfHubHTTPError):
        status = error.response.status_code
        reason, fault, remedy = _classify_answer(error, status, repository)
        code = error.response.headers.get("X-Error-Code", "")
        failure = ModelstageError(reason, f"{failed}: {fault}.", remedy, uri=uri, store_code=code)
        return failure.replace(http_status=status, retry_after=stated_wait(error.response.headers))
    if found := not file_limit_failure(error) and _classify_failure(error):
        reason, fault, remedy = found
        return ModelstageError(reason, f"{failed}: {fault}.", remedy, uri=uri)
    return as_failure(error)


def _classify_answer(
    error: errors.HfHubHTTPError, status: int, repository: Repository
) -> tuple[Reason, str, str]:
    token = "check that the token may read it" if repository.has_token else _LOG_IN
    if isinstance(error, errors.GatedRepoError):
        remedy = f"Ask for access at {repository.endpoint}/{repository.name}, and {token}."
        return Reason.REPOSITORY_GATED, "the repository is gated", remedy
    if isinstance(error, errors.RevisionNotFoundError):
        return (
            Reason.MODEL_NOT_FOUND,
            "there is no such revision",
            "Name a branch, tag or commit after the @.",
        )
    if isinstance(error, errors.RepositoryNotFoundError) or (status == 404 and not repository.commit):
        remedy = f"Check the name. If it is private, {token}."
        return Reason.MODEL_NOT_FOUND, "there is no such repository, or it is private", remedy
    text = error.response.headers.get("X-Error-Message", "")[:300]
    answered = f"it answered {status}" + (f" ({text})" if text else "")
    if status == 401:
        return Reason.CREDENTIALS_REJECTED, answered, f"Make a new token, and {_LOG_IN}."
    if status == 403:
        return Reason.ACCESS_DENIED, answered, f"Check that no proxy blocks it, and {token}."
    reason, remedy = explain_status(status) or (Reason.STORE_REFUSED, _CHECK_ENDPOINT)
    more = f" For higher limits, {_LOG_IN}." if status == 429 and not repository.has_token else ""
    return reason, answered, remedy + more


def _classify_failure(error: BaseException | None) -> tuple[Reason, str, str] | None:
    causes: list[BaseException] = []
    while error is not None and error not in causes:
        causes.append(error)
        error = error.__cause__ or error.__context__
    # By name, because the library's major versions use different HTTP packages.
    kinds = {kind.__name__ for cause in causes for kind in type(cause).__mro__}

    def has(*wanted: type[BaseException]) -> bool:
        return any(isinstance(cause, wanted) for cause in causes)

    if has(errors.OfflineModeIsEnabled):
        return Reason.BAD_SETTING, "HF_HUB_OFFLINE is set", "Unset it, or push a folder."
    if has(errors.HFValidationError):
        return Reason.BAD_SOURCE, "that is no repository's name", "Write hf://ORG/NAME[@REVISION]."
    if has(ssl.SSLCertVerificationError):
        remedy = "Name a bundle with its issuer's CA in SSL_CERT_FILE. --ca-bundle is for the bucket alone."
        return Reason.TLS_UNTRUSTED, "its certificate failed verification", remedy
    if has(socket.gaierror):
        return Reason.DNS_FAILED, "the host name does not resolve", "Check DNS, HF_ENDPOINT and HTTPS_PROXY."
    if has(TimeoutError) or "TimeoutException" in kinds:
        return Reason.STORE_STALLED, "no answer came, or it stopped", "Check the network, or raise --timeout."
    if kinds & {"UnsupportedProtocol", "InvalidURL"}:
        return Reason.BAD_SETTING, "that is no HTTP address", _CHECK_ENDPOINT
    if has(ConnectionError) or "TransportError" in kinds:
        remedy = "Check the network, HF_ENDPOINT and HTTPS_PROXY."
        return Reason.STORE_UNREACHABLE, "the connection was refused or broke", remedy
    if has(json.JSONDecodeError) or kinds & {"TooManyRedirects", "DecodingError"}:
        return Reason.STORE_REFUSED, "the answer is not the Hub's", _CHECK_ENDPOINT
    return None
