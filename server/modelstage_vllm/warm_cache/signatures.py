"""Which entries a start may run. An entry is signed like a model whose one file is KEY.tar.gz."""

from dataclasses import replace

from modelstage.errors import ModelstageError
from modelstage.integrity.demand import Demand, Demands
from modelstage.integrity.signature import public_pem, read_signing_key, sign, verify_signature
from modelstage.options import Options
from modelstage.policy import Policy
from modelstage_vllm.warm_cache.entries import Entry, key_of


class Signatures:
    """For a start that demands a digest or a signature, or that signs what it publishes."""

    def __init__(self, options: Options, fetchers: Demands) -> None:
        self.key = read_signing_key(options.sign_key) if options.sign_key else None
        own = Policy.of(options)
        policy = own.joined(fetchers)
        self.demands = [demand for demand in policy.demands if demand.trusted]
        """A signature must satisfy them all. If there are none, no entry is run."""
        if own.authenticates and not options.signed_by:
            self.demands = []  # Keys that only the manifest names may have been put there by anybody.
        elif self.key and not policy.authenticates:
            self.demands = [Demand(trusted=public_pem(self.key))]

    def signed(self, entry: Entry) -> Entry:
        assert self.key
        return replace(entry, signature=sign("warm-cache", {_name(entry): entry.sha256}, self.key).decode())

    def proves(self, entry: Entry) -> bool:
        return bool(self.demands) and all(_satisfies(entry, demand) for demand in self.demands)


def _satisfies(entry: Entry, demand: Demand) -> bool:
    try:
        files = verify_signature((entry.signature or "").encode(), demand.trusted, demand.signers).files
    except ModelstageError:
        return False
    found = [(name, check.algorithm, check.value.hex()) for name in files for check in files[name]]
    return found == [(_name(entry), "sha256", entry.sha256)]


def _name(entry: Entry) -> str:
    return f"{key_of(entry.facts)}.tar.gz"
