"""Values for charts that are only rendered."""

from tests.cluster.kube import CHART, merged, only, render

LEAST = {"model": {"uri": "s3://models/llm"}, "s3": {"credentialsSecret": "s3"}}
OPENSHIFT = ("--values", CHART / "values-openshift.yaml")
EVERYTHING = {
    "model": {
        "servedName": "a: b",
        "expectRevision": "0123",
        "verify": "require",
        "expectDigest": "sha256:" + "0" * 64,
        "signedBy": [
            {"pem": "-----BEGIN CERTIFICATE-----\nAAAA\n-----END CERTIFICATE-----\n"},
            {"configMap": "keys", "key": "a.pub"},
            {"secret": "keys", "key": "b.pub"},
        ],
        "signers": ["Example, Inc."],
    },
    "s3": {
        "endpoint": "https://store.example:9000",
        "region": "eu-west-1",
        "addressing": "path",
        "anonymous": True,
        "caBundles": [{"secret": "tls", "key": "ca.crt"}, {"configMap": "ca", "key": "ca.crt"}],
        "injectTrustedCA": True,
    },
    "serviceAccount": {"create": True, "annotations": {"eks.amazonaws.com/role-arn": "arn"}},
    "images": {"registry": "registry.example:5000/ml", "pullSecrets": ["pull"]},
    "fetcher": {"extraArgs": ["--exclude", "*.md"], "resources": {"limits": {"memory": "2Gi"}}},
    "server": {"gpus": 2, "extraArgs": ["-tp", "2", "-cc", '{"mode": 0}'], "apiKey": {"secret": "key"}},
    "warmCache": {"uri": "/mnt/cache", "readOnly": True},
    "service": {"type": "NodePort", "port": 80, "annotations": {"a": "b"}},
    "monitoring": {"labels": {"release": "prometheus"}, "alerts": {"pods": r"llm\.-.*"}},
    "replicas": 3,
    "strategy": {"type": "Recreate"},
    "extraEnv": [{"name": "A", "value": "1"}],
    "extraVolumes": [{"name": "cache", "persistentVolumeClaim": {"claimName": "cache"}}],
    "extraVolumeMounts": [{"name": "cache", "mountPath": "/mnt/cache"}],
    "podLabels": {"team": "ml"},
    "podAnnotations": {"a": "b"},
    "nodeSelector": {"gpu": "h100"},
    "tolerations": [{"key": "nvidia.com/gpu", "operator": "Exists"}],
    "affinity": {"nodeAffinity": {}},
    "priorityClassName": "serving",
    "runtimeClassName": "nvidia",
}


def pod_spec(changes, *flags):
    return only("Deployment", render(merged(LEAST, changes), *flags))["spec"]["template"]["spec"]
