"""Real stores, a fault relay, models and process control, shared by the tests, the benchmarks and the demo.

stores       moto, MinIO and SeaweedFS on loopback, and buckets in them
folder_store a folder as a bucket, sent with sendfile so that it sets no limit
relay        an HTTP relay before a store, with a request log, TLS and outages
faults       what the relay can do to a request, and predicates that choose requests
link         the relay's bandwidth cap and latency
tls          throw-away certificate authorities
checkpoints  small model layouts as {path: bytes}, without torch
models       models that a real engine can run
process      the installed command, other child processes, ports and HTTP
procfs       what /proc shows of processes
engine       the environment and flags of a vLLM engine, and requests to it
devices      the devices that torch can stream to
nvidia       a stand-in for NVIDIA's driver
"""
