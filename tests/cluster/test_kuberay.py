"""deploy/kuberay, as the API server and Pod Security `restricted` judge it. Ray has its own tests."""

import pytest

from tests.cluster.kube import CommandError
from tests.cluster.platforms import pod
from tests.server.ray.examples import kuberay

pytestmark = pytest.mark.cluster

FILES = ("ray-service.yaml", "ray-job.yaml")


def pod_specs():
    service = kuberay("ray-service.yaml")["RayService"]["spec"]
    job = kuberay("ray-job.yaml")["RayJob"]["spec"]
    clusters = service["rayClusterConfig"], job["rayClusterSpec"]
    groups = [group for each in clusters for group in (each["headGroupSpec"], *each["workerGroupSpecs"])]
    return [job["submitterPodTemplate"]["spec"], *(group["template"]["spec"] for group in groups)]


@pytest.fixture(scope="module")
def namespace(new_namespace):
    """One for all, as nothing is created in it."""
    with new_namespace() as namespace:
        yield namespace


@pytest.mark.parametrize("name", FILES)
def test_the_manifests_fit_kuberays_schemas(namespace, name):
    namespace.dry_run(*kuberay(name).values())


def test_the_schemas_catch_a_misspelt_field(namespace):
    service = kuberay("ray-service.yaml")["RayService"]
    service["spec"]["serveConfig2"] = ""
    with pytest.raises(CommandError, match="unknown field"):
        namespace.dry_run(service)


def test_the_pod_templates_are_accepted_as_pods(namespace):
    """The schemas would pass a privileged pod, or a mount without its volume."""
    specs = pod_specs()
    assert len(specs) == 5
    for spec in specs:
        namespace.dry_run(pod(spec))


def test_the_images_have_this_version(version):
    containers = [
        each for spec in pod_specs() for each in spec["containers"] + spec.get("initContainers", [])
    ]
    expected = {f"modelstage-fetcher:{version}", f"modelstage-ray:{version}"}
    assert {container["image"] for container in containers} == expected
