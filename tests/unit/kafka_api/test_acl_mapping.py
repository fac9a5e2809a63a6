import itertools

import pytest

from skidway.broker.kafka_api.acl_mapping import KINDS, Acl, Operation, acls_of, folded, plan_grant, plan_revoke
from skidway.coordinator.metadata.access import Action, Permission, Resource, checked_permission
from skidway.wire.errors import Fault

OPERATIONS = {str(operation): operation for operation in Operation}
EVERYWHERE = [f"All {resource.name} *" for resource in KINDS if resource is not Resource.CLUSTER]


def parts(text):
    """Of "Read,Write topic orders" or "admin cluster"."""
    names, resource, pattern = (*text.split(), "")[:3]
    return [(Resource[resource.upper()], pattern, name) for name in names.split(",")]


def acls(*texts):
    return {Acl(resource, pattern, OPERATIONS[name]) for text in texts for resource, pattern, name in parts(text)}


def permissions(*texts):
    return {Permission(r, pattern, Action[name.upper()]) for text in texts for r, pattern, name in parts(text)}


@pytest.mark.parametrize(
    ("asked", "granted"),
    [
        ("Write,Describe,Create topic t", "write,describe,create topic t"),
        ("Read,DescribeConfigs topic t*", "read topic t*"),
        ("All topic *", "read,write,admin topic *"),
        ("Create,Delete,Alter,AlterConfigs topic t", "admin topic t"),
        ("All group g", "read,admin group g"),
        ("Describe,DescribeConfigs,IdempotentWrite cluster", "describe cluster"),
    ],
)
def test_acls_become_the_narrowest_permissions(asked, granted):
    assert plan_grant((), acls(asked)) == (permissions(granted), {})


@pytest.mark.parametrize(
    ("asked", "reason"),
    [
        ("Delete topic t", "add Create on topic 't', Alter on topic 't', AlterConfigs on topic 't'"),
        ("Delete group g", "add Read on group 'g'"),
        ("All cluster", "add All on topic '*', All on group '*'"),
        ("Alter cluster", "no permission for Alter on the cluster alone: use All, Describe"),
        ("Write group g", "no permission for Write on group 'g'"),
        ("DescribeConfigs topic t", "comes with Describe"),
    ],
)
def test_what_would_grant_more_is_refused_with_what_it_lacks(asked, reason):
    granted, refusals = plan_grant(permissions("read topic other"), acls(asked))
    assert (granted, set(refusals)) == (set(), acls(asked))
    assert reason in str(*refusals.values())


def test_what_a_user_holds_counts_towards_a_permission():
    held, _ = plan_grant((), acls(*EVERYWHERE))
    assert plan_grant(held, acls("All cluster")) == (permissions("admin cluster"), {})


@pytest.mark.parametrize("resource", KINDS)
def test_no_set_of_acls_brings_or_leaves_one_that_was_not_asked_for(resource):
    pattern = "" if resource is Resource.CLUSTER else "*"
    every = [Acl(resource, pattern, operation) for operation in Operation if Operation.READ <= operation <= 11]
    for asked in (set(chosen) for size in range(len(every) + 1) for chosen in itertools.combinations(every, size)):
        granted, refusals = plan_grant((), asked)
        assert all(checked_permission(*permission) for permission in granted)
        listed = acls_of(granted)
        assert listed == {acl for acl in asked - refusals.keys() if acl.operation is not Operation.DESCRIBE_CONFIGS}
        assert plan_revoke(granted, folded(listed)) == (granted, set())


def test_a_permission_on_the_cluster_is_listed_with_all_that_it_reaches():
    assert folded(acls_of(permissions("admin cluster"))) == acls("All cluster", *EVERYWHERE)
    assert acls("Describe cluster", "Describe topic *", "Describe group *") <= acls_of(permissions("read cluster"))


def test_removing_part_of_a_permission_keeps_the_rest_or_is_refused():
    owner = permissions("read,write,admin topic t")
    assert plan_revoke(owner, acls("Write topic t")) == (permissions("write topic t"), set())
    assert plan_revoke(owner, acls("Delete,Alter,AlterConfigs topic t")) == (
        permissions("admin topic t"),
        permissions("create topic t"),
    )
    with pytest.raises(Fault, match="also remove Alter on topic 't', AlterConfigs on topic 't'"):
        plan_revoke(owner, acls("Delete topic t"))
    revoked, granted = plan_revoke(permissions("admin cluster"), acls("All cluster"))
    assert (revoked, folded(acls_of(granted))) == (permissions("admin cluster"), acls(*EVERYWHERE))
    with pytest.raises(Fault, match="also remove All on the cluster"):
        plan_revoke(permissions("admin cluster"), acls("Read topic *"))
