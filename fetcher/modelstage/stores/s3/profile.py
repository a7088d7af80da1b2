"""The active profile of the AWS config file."""

from typing import Any

import botocore.session
from botocore.exceptions import BotoCoreError

from modelstage.errors import ModelstageError, Reason
from modelstage.system.environment import tidy_environment


class Profile:
    """Its settings as they are on disk now."""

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
