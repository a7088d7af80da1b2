"""Values for charts that are only rendered."""

from tests.cluster.kube import CHART, merged, only, render

LEAST = {"model": {"uri": "s3://models/llm"}, "s3": {"credentialsSecret": "s3"}}
OPENSHIFT = ("--values", CHART / "values-openshift.yaml")
EVERYTHING = {
    "model": {
        "servedName": "a: b",
        "expectRevision": "01234567",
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
    "warmCache": {"uri": "/mnt/cache", "readOnly": False, "signKey": {"secret": "signing"}},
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
OPT_INS = {
    name: {"enabled": True} for name in ("autoscaling", "podDisruptionBudget", "networkPolicy", "ingress")
}
# What YAML or a template would take for something else.
ODD = 'a: "b" #c {{ fail "d" }}\n---\ne'
APPS = {"namespaceSelector": {"matchLabels": {"team": "apps"}}}
STORE = {"to": [{"ipBlock": {"cidr": "192.0.2.0/24"}}], "ports": [{"port": 443}]}
RESTRICTED = {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}
FLEET = {
    "adapters": {"uri": "s3://models/adapters", "size": "1.5Gi"},
    "fetcher": {"extraEnv": [{"name": "B", "value": ODD}]},
    "server": {"extraEnv": [{"name": "A", "value": ODD}]},
    "terminationGracePeriodSeconds": 20,
    "preStopSeconds": 0,
    "ingress": {
        "enabled": True,
        "className": "123",
        "annotations": {"a": ODD},
        "hosts": ["*.example.com", "llm.example.org"],
        "paths": ["/v1", "/health"],
        "tls": [{"secretName": "tls", "hosts": ["llm.example.org"]}],
    },
    "httpRoute": {
        "enabled": True,
        "parentRefs": [{"name": "public", "namespace": "gateways", "port": 443}],
        "annotations": {"a": ODD},
        "hostnames": ["*.example.com"],
    },
    "autoscaling": {
        "enabled": True,
        "minReplicas": 0,
        "prometheus": {"metadata": {"authModes": "bearer"}, "authenticationRef": {"name": "true"}},
        "extraTriggers": [{"type": "cron", "metadata": {"start": "0 6 * * *", "desiredReplicas": "1"}}],
    },
    "podDisruptionBudget": {"enabled": True, "maxUnavailable": "25%"},
    "networkPolicy": {
        "enabled": True,
        "clients": [APPS],
        "extraIngress": [{"ports": [{"port": 4180}]}],
        "egress": [STORE],
    },
    "nodeCache": {"existingClaim": "cache", "prefetch": {"enabled": True}},
    "monitoring": {
        "enabled": True,
        "alerts": {"labels": {"team": "1"}, "runbookUrl": "https://example.com/#a"},
    },
    "extraContainers": [{"name": "proxy", "image": "proxy", "args": [ODD], "securityContext": RESTRICTED}],
    "extraInitContainers": [{"name": "login", "image": "login", "securityContext": RESTRICTED}],
    "extraObjects": [
        {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "a"}, "data": {"b": ODD}}
    ],
    "fullnameOverride": "chat",
    "commonLabels": {"cost-center": "0123"},
    "topologySpreadConstraints": [
        {"maxSkew": 1, "topologyKey": "zone", "whenUnsatisfiable": "DoNotSchedule"}
    ],
}


def pod_spec(changes, *flags):
    return only("Deployment", render(merged(LEAST, changes), *flags))["spec"]["template"]["spec"]
