"""The earlier home of `Profile`."""

from modelstage.stores.s3.settings import Profile

__all__ = ["Profile"]
