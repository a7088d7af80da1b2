"""The spellings that vLLM accepts for the flags that we read. tests/contract compares them with vLLM's."""

# What follows the bar may be cut short or left out. With less, the flag is another one, or is ambiguous.
# Short forms come after commas.
_FLAGS = """
    api-k|ey  api-s|erver-count,-asc,-as  com|pilation-config,-cc,-c  cpu-d|istributed-timeout-seconds
    data-parallel-a|ddress,-dpa  data-parallel-b|ackend,-dpb  data-parallel-e|xternal-lb,-dpe
    data-parallel-h|ybrid-lb,-dph  data-parallel-m|ulti-port-external-lb,-dpm  data-parallel-ra|nk,-dpn
    data-parallel-size|,-dp  data-parallel-size-|local,-dpl  data-parallel-st|art-rank,-dpr
    default-m|m-loras  disable-fau|lt-tolerance  disable-lor|a  distributed-e|xecutor-backend
    distributed-t|imeout-seconds  ec-t|ransfer-config  enable-fa|ult-tolerance  enable-lor|a
    grpc|  grpc-|port  hea|dless  hel|p,-h  hf-c|onfig-path  hf-t|oken  ho|st
    kv-offloading-s|ize  kv-t|ransfer-config  loa|d-format  lora-m|odules
    master-a|ddr  max-lora-r|ank  mm-t|ensor-ipc  model-l|oader-extra-config
    nn|odes,-n  no-enable-fa|ult-tolerance  no-enable-lor|a  no-n|uma-bind  nod|e-rank,-r
    numa-bind|  numa-bind-c|pus  numa-bind-n|odes  ot|lp-traces-endpoint
    pi|peline-parallel-size,-pp  por|t  ser|ved-model-name  sh|utdown-timeout
    spec-me|thod  spec-mo|del  specu|lative-config,-sc,-s  ssl-cer|tfile  ssl-k|eyfile
    te|nsor-parallel-size,-tp,-t  tokenizer|  ud|s  worker-e|xtension-cls
"""

NAMES = {
    spelling: (needed + optional).replace("disable-", "no-enable-")
    for needed, optional, *short in (entry.replace("|", ",").split(",") for entry in _FLAGS.split())
    for spelling in (*short, *(f"--{needed}{optional[:end]}" for end in range(len(optional) + 1)))
}
"""From each spelling, with dashes for underscores, to the flag's full name."""

NO_NEGATION = "no-.*|aggregate-engine-.*|.*-multi-port-external-lb|disable-log-stats|grpc|headless|hf-token"
"""The switches that have no --no- form."""
