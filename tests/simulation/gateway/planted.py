"""Real bugs in the gateway, each patched in for the length of one test, to show that its checkers can fail."""

from dataclasses import replace

from skidway.broker.gateway import messages
from skidway.broker.gateway.groups import lag, seek
from skidway.broker.gateway.records import requests
from skidway.broker.gateway.subscribe.fetcher import SubscriptionFetcher
from skidway.broker.node.partitions import Offsets
from skidway.v1.broker_pb2 import ACKS_LEADER
from skidway.wire.errors import Code
from tests.simulation.planted import wrap


def forward_again_when_the_outcome_is_unknown(patch):
    patch.setattr(requests, "_RETRY_CODES", (*requests._RETRY_CODES, Code.OUTCOME_UNKNOWN))


def forward_with_acks_1(patch):
    patch.setattr(messages, "acks_message", lambda acks: ACKS_LEADER)


def commit_on_delivery(patch):
    def put(original, self, reply, held, end):
        held.to_commit = end
        original(self, reply, held, end)

    wrap(patch, SubscriptionFetcher, "_put", put)


def drop_the_rest_of_a_fetch_that_is_split(patch):
    wrap(patch, SubscriptionFetcher, "_split", lambda original, *arguments: list(original(*arguments))[:1])


def count_lag_from_the_current_offset(patch):
    def lag_in_records(original, partition, offsets):
        message = original(partition, offsets)
        message.lag = offsets.high_watermark - (partition.current_offset or 0)
        return message

    wrap(patch, lag, "_lag_in_records", lag_in_records)


def give_an_unknown_lag_as_zero(patch):
    def lag_in_records(original, partition, offsets):
        return original(partition, Offsets() if offsets.fault else offsets)

    wrap(patch, lag, "_lag_in_records", lag_in_records)


def seek_to_the_log_end_offset(patch):
    def seek_target(original, request, index, offsets):
        return original(request, index, replace(offsets, high_watermark=offsets.log_end_offset))

    wrap(patch, seek, "_seek_target", seek_target)


def seek_past_the_record_found_by_time(patch):
    def seek_target(original, request, index, offsets):
        return original(request, index, offsets) + (offsets.found is not None)

    wrap(patch, seek, "_seek_target", seek_target)
