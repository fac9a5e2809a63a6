"""What Kubernetes itself makes of the manifests. The tests stand in for the kubelet, and say which pods are ready."""

import json
from contextlib import ExitStack

import pytest

from tests.interop.deploy.control_plane import ControlPlane
from tests.interop.deploy.tools import needs
from tests.waiting import wait_for

pytestmark = [pytest.mark.timeout(400), needs("kubectl", "kube-apiserver", "kube-controller-manager", "etcd")]

CONTROLLER = "--as=system:serviceaccount:kube-system:statefulset-controller"
REFUSAL = "another broker is not ready"


@pytest.fixture(scope="module")
def plane(tmp_path_factory, rendered):
    with ExitStack() as stack:
        plane = ControlPlane(tmp_path_factory.mktemp("kubernetes"), stack)
        plane.kubectl("create", "namespace", "skidway")
        plane.kubectl("label", "namespace", "skidway", "pod-security.kubernetes.io/warn=restricted")
        plane.kubectl("apply", "--filename=-", stdin=rendered)
        wait_for(lambda: len(images(plane)) == 3, "the pods", step=0.2)
        yield plane


def images(plane):
    return [pod["spec"]["containers"][0]["image"] for pod in plane.get("pods")["items"]]


def report(plane, ordinal, *, ready, state="running"):
    container = {"name": "broker", "image": "", "imageID": "", "ready": ready, "restartCount": 0, "state": {state: {}}}
    conditions = [{"type": "Ready", "status": str(ready)}]
    patch = json.dumps({"status": {"phase": "Running", "conditions": conditions, "containerStatuses": [container]}})
    plane.kubectl("patch", "pod", f"skidway-{ordinal}", "--subresource=status", "--type=merge", f"--patch={patch}")


def is_refused(plane, ordinal, *as_user):
    return REFUSAL in plane.attempt("delete", "pod", f"skidway-{ordinal}", "--dry-run=server", *as_user).stderr


def wait_until_held_at(plane, ordinal):
    def refusals():
        return [event["message"] for event in plane.get("events")["items"] if REFUSAL in event["message"]]

    wait_for(lambda: any(f"skidway-{ordinal} " in text for text in refusals()), "the rollout to be refused", step=0.2)


def test_the_manifests_are_accepted_as_restricted(plane, rendered):
    apply = ("apply", "--dry-run=server", "--validate=strict", "--warnings-as-errors", "--filename=-")
    assert len(plane.kubectl(*apply, stdin=rendered).splitlines()) == 7
    lax = rendered.replace("allowPrivilegeEscalation: false", "allowPrivilegeEscalation: true")
    assert "restricted" in plane.attempt(*apply, stdin=lax).stderr
    assert "unknown field" in plane.attempt(*apply, stdin=rendered.replace("startupProbe", "startProbe")).stderr


def test_a_rollout_takes_no_broker_while_another_is_not_ready(plane):
    for ordinal in range(3):
        report(plane, ordinal, ready=ordinal != 0)
    wait_for(lambda: is_refused(plane, 2, CONTROLLER), "the policy to be in force", step=0.2)
    assert not is_refused(plane, 2)
    plane.kubectl("set", "image", "statefulset/skidway", "broker=new")
    wait_until_held_at(plane, 2)
    assert images(plane) == ["skidway", "skidway", "skidway"]

    report(plane, 0, ready=True)
    wait_for(lambda: images(plane) == ["skidway", "skidway", "new"], "the first pod's turn", step=0.2)
    report(plane, 0, ready=False)
    wait_for(lambda: plane.get("statefulset", "skidway")["status"].get("readyReplicas") == 1, "the news", step=0.2)
    assert is_refused(plane, 0, CONTROLLER)
    report(plane, 2, ready=True)
    wait_until_held_at(plane, 1)
    assert images(plane) == ["skidway", "skidway", "new"]

    # A broker that keeps crashing is no loss, and the rollout may bring its cure.
    report(plane, 1, ready=False, state="waiting")
    wait_for(lambda: images(plane) == ["skidway", "new", "new"], "the second pod's turn", step=0.2)
    report(plane, 1, ready=True)
    wait_for(lambda: images(plane) == ["new", "new", "new"], "the last pod's turn", step=0.2)

    plane.kubectl("scale", "statefulset", "skidway", "--replicas=4")
    wait_for(lambda: len(images(plane)) == 4, "a fourth pod", step=0.2)
    report(plane, 3, ready=False)
    plane.kubectl("scale", "statefulset", "skidway", "--replicas=3")
    wait_for(lambda: len(images(plane)) == 3, "the fourth pod to go", step=0.2)
