"""The pods that the examples lead to.

Neither KServe's controller nor the production-stack chart is installed, so this follows their sources for
the fields that the examples use. It shows that the containers work as those platforms would start them.
"""

from tests.cluster.kube import Manifest, example, merged, only

MODEL_MOUNT = {"name": "kserve-provision-location", "mountPath": "/mnt/models"}


def pod(spec: Manifest) -> Manifest:
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {"name": "llm", "labels": {"app": "llm"}},
        "spec": spec,
    }


def plain_pod() -> Manifest:
    return pod(example("deployment.yaml")["spec"]["template"]["spec"])


def kserve_pod() -> Manifest:
    storage = example("kserve/storage-container.yaml")
    runtime = example("kserve/serving-runtime.yaml")["spec"]
    service = example("kserve/inference-service.yaml")
    predictor = service["spec"]["predictor"]
    model = predictor.pop("model")
    uri = model.pop("storageUri")

    # KServe joins the three by these names.
    assert predictor.pop("storageContainerName") == storage["metadata"]["name"]
    assert any(uri.startswith(each["prefix"]) for each in storage["spec"]["supportedUriFormats"])
    assert model.pop("modelFormat")["name"] in [each["name"] for each in runtime["supportedModelFormats"]]

    (server,) = runtime["containers"]
    server |= model
    server["args"] = [
        argument.replace("{{.Name}}", service["metadata"]["name"]) for argument in server["args"]
    ]
    server["volumeMounts"].append({**MODEL_MOUNT, "readOnly": True})
    initializer = {
        **storage["spec"]["container"],
        "args": [uri, "/mnt/models"],
        "volumeMounts": [MODEL_MOUNT],
    }
    volumes = [*runtime["volumes"], {"name": MODEL_MOUNT["name"], "emptyDir": {}}]
    return pod({**predictor, "initContainers": [initializer], "containers": [server], "volumes": volumes})


def production_stack_pod() -> Manifest:
    engine = example("production-stack-values.yaml")["servingEngineSpec"]
    (model,) = engine["modelSpec"]
    config = model["vllmConfig"]
    shared = {
        "envFrom": [{"secretRef": model["envFromSecret"]}],
        "securityContext": engine["containerSecurityContext"],
    }
    fetcher = {**model["initContainer"], **shared}
    fetcher["volumeMounts"] = fetcher.pop("extraVolumeMounts")
    server = {
        **shared,
        "name": "vllm",
        "image": f"{model['repository']}:{model['tag']}",
        "command": ["vllm", "serve", model["modelURL"], "--host", "0.0.0.0", "--port", "8000"],
        "args": ["--tensor-parallel-size", str(config["tensorParallelSize"]), *config["extraArgs"]],
        "env": [{"name": "PROMETHEUS_MULTIPROC_DIR", "value": "/tmp"}, *model.get("env", [])],
        "startupProbe": {"httpGet": {"path": "/health", "port": 8000}, **engine["startupProbe"]},
        "volumeMounts": [{"name": "shm", "mountPath": "/dev/shm"}, *model["extraVolumeMounts"]],
    }
    volumes = [{"name": "shm", "emptyDir": {"medium": "Memory"}}, *model["extraVolumes"]]
    return pod({"initContainers": [fetcher], "containers": [server], "volumes": volumes})


def as_pod(manifests: list[Manifest], index: int, leader_address: str) -> Manifest:
    """What LeaderWorkerSet's controller makes of the leader's or a worker's template."""
    group = only("LeaderWorkerSet", manifests)
    templates = group["spec"]["leaderWorkerTemplate"]
    pod = merged(
        templates["workerTemplate" if index else "leaderTemplate"], {"apiVersion": "v1", "kind": "Pod"}
    )
    pod["metadata"]["name"] = f"{group['metadata']['name']}-0" + (f"-{index}" if index else "")
    added = {
        "LWS_LEADER_ADDRESS": leader_address,
        "LWS_GROUP_SIZE": templates["size"],
        "LWS_WORKER_INDEX": index,
    }
    for container in pod["spec"]["initContainers"] + pod["spec"]["containers"]:
        container["env"] = [{"name": k, "value": str(v)} for k, v in added.items()] + container.get("env", [])
    return pod
