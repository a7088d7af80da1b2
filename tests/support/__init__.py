"""Real stores, a fault relay, models and process control for the tests, the demo and the benchmarks.

stores       moto, MinIO and SeaweedFS on loopback, and buckets in them
accounts     MinIO users with real policies, which can be revoked
sts          web identity and container credentials that MinIO accepts
relay        an HTTP relay before a store, with a request log, TLS and outages
faults       what the relay can do to a request, and predicates that choose requests
link         the relay's bandwidth cap and latency
tls          throw-away certificate authorities
checkpoints  small model layouts as {path: bytes}, without torch
models       models that a real engine can run
process      the installed command, other child processes, ports and HTTP
isolation    a test in a network of its own
pod          volumes, memory limits and scrapes, as in a pod
engine       the environment and flags of a vLLM engine, and requests to it
"""
