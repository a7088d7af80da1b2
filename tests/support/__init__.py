"""Helpers that only the tests use. Those that the benchmarks and the demo share are in `testbed`.

accounts   MinIO users with real policies, which can be revoked
sts        web identity and container credentials that MinIO accepts
isolation  a test in a network of its own
pod        volumes, memory limits and scrapes, as in a pod
plugins    somebody else's vLLM plugin
docs       the manual's examples
"""
