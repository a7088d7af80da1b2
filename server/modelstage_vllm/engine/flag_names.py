"""The spellings that vLLM accepts for the flags that we read. tests/contract compares them with vLLM's."""

_SHORT = {
    "-tp": "tensor-parallel-size",
    "-t": "tensor-parallel-size",
    "-pp": "pipeline-parallel-size",
    "-dp": "data-parallel-size",
    "-dpl": "data-parallel-size-local",
    "-n": "nnodes",
    "-r": "node-rank",
    "-dpa": "data-parallel-address",
    "-dpe": "data-parallel-external-lb",
    "-dph": "data-parallel-hybrid-lb",
    "-dpn": "data-parallel-rank",
    "-dpr": "data-parallel-start-rank",
    "-dpb": "data-parallel-backend",
    "-dpm": "data-parallel-multi-port-external-lb",
    "-asc": "api-server-count",
    "-as": "api-server-count",
    "-sc": "speculative-config",
    "-s": "speculative-config",
    "-cc": "compilation-config",
    "-c": "compilation-config",
    "-h": "help",
}

# What follows the bar may be cut short or left out. With less, the flag is another one, or is ambiguous.
_LONG = """
    api-k|ey  api-s|erver-count  com|pilation-config  cpu-d|istributed-timeout-seconds
    data-parallel-a|ddress  data-parallel-b|ackend  data-parallel-m|ulti-port-external-lb
    data-parallel-size|  data-parallel-size-|local  default-m|m-loras  distributed-e|xecutor-backend
    distributed-t|imeout-seconds  ec-t|ransfer-config  enable-fa|ult-tolerance  grpc|  grpc-|port
    hea|dless  hel|p  hf-c|onfig-path  hf-t|oken  ho|st  kv-offloading-s|ize  kv-t|ransfer-config
    loa|d-format  lora-m|odules  master-a|ddr
    mm-t|ensor-ipc  model-l|oader-extra-config  nn|odes  no-enable-fa|ult-tolerance  no-n|uma-bind
    nod|e-rank  numa-bind|  numa-bind-c|pus  numa-bind-n|odes  ot|lp-traces-endpoint
    pi|peline-parallel-size  por|t  ser|ved-model-name  sh|utdown-timeout
    spec-me|thod  spec-mo|del  specu|lative-config  ssl-cer|tfile  ssl-k|eyfile
    te|nsor-parallel-size  tokenizer|  ud|s
    data-parallel-e|xternal-lb  data-parallel-h|ybrid-lb  data-parallel-ra|nk  data-parallel-st|art-rank
    enable-lor|a  no-enable-lor|a  max-lora-r|ank  worker-e|xtension-cls
    disable-lor|a  disable-fau|lt-tolerance
"""

NAMES = _SHORT | {
    f"--{needed}{optional[:length]}": (needed + optional).replace("disable-", "no-enable-")
    for needed, _, optional in (entry.partition("|") for entry in _LONG.split())
    for length in range(len(optional) + 1)
}
"""From each spelling, with dashes for underscores, to the flag's full name."""

NO_NEGATION = "no-.*|aggregate-engine-.*|.*-multi-port-external-lb|disable-log-stats|grpc|headless|hf-token"
"""The switches that have no --no- form."""
