"""A share consumer that makes one request at a time, for partition 0 of the topic that has its group's name."""

ACCEPT, RELEASE, REJECT, RENEW = 1, 2, 3, 4


class ShareMember:
    def __init__(self, wire, name, version=lambda api: 1 if api == "ShareGroupHeartbeat" else 2):
        self.lease_ms = None
        self._wire, self._version, self._epoch = wire, version, 0
        self._identity = {"group_id": name, "member_id": "member"}
        self._topic_id = wire.topic(name, 12).topic_id

    def heartbeat(self, **fields):
        return self._wire.call("ShareGroupHeartbeat", self._version("ShareGroupHeartbeat"), **self._identity | fields)

    def fetch(self, types=(), epoch=None, max_records=500, **fields):
        reply = self._call("ShareFetch", types, epoch, max_records=max_records, max_wait_ms=10_000, **fields)
        assert reply.error_code == 0, reply
        self.lease_ms = reply.acquisition_lock_timeout_ms
        return reply.responses[0].partitions[0]

    def acknowledge(self, types, epoch=None):
        """`types` is by offset, or is a list of batches. Returns the error code."""
        reply = self._call("ShareAcknowledge", types, epoch)
        return reply.error_code or reply.responses[0].partitions[0].error_code

    @staticmethod
    def acquired(partition):
        return [(each.first_offset, each.last_offset, each.delivery_count) for each in partition.acquired_records]

    def _call(self, api, types, epoch, **fields):
        if isinstance(types, dict):
            types = [{"first_offset": at, "last_offset": at, "acknowledge_types": [kind]} for at, kind in types.items()]
        topics = [{"topic_id": self._topic_id, "partitions": [{"acknowledgement_batches": list(types)}]}]
        epoch = self._epoch if epoch is None else epoch
        reply = self._wire.call(
            api, self._version(api), share_session_epoch=epoch, topics=topics, **self._identity, **fields
        )
        self._epoch = self._epoch if reply.error_code else epoch + 1
        return reply
