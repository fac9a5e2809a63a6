"""Random Kafka messages, made from the codec's own declarations."""

from skidway.wire.kafka.messages import APIS
from skidway.wire.kafka.schema import layouts

_BITS = {"int8": 8, "int16": 16, "int32": 32, "int64": 64}


def every_message():
    """Each request and response type, with each of its versions."""
    for api in APIS.values():
        for kind in (api.request_type(), api.response_type()):
            yield from ((kind, version) for version in range(api.newest + 1))


def sample(kind, version, rng, tags=True):
    """It sets only what the version can carry."""

    def value(kind):
        if kind in _BITS:
            return rng.getrandbits(_BITS[kind]) - 2 ** (_BITS[kind] - 1)
        if isinstance(kind, type):
            return sample(kind, version, rng, tags)
        return {
            "bool": lambda: rng.random() < 0.5,
            "uint16": lambda: rng.getrandbits(16),
            "float64": rng.random,
            "uuid": lambda: rng.randbytes(16),
            "string": lambda: rng.choice(["", "tópic", "t" * 126, "t" * 127]),
        }.get(kind, lambda: rng.randbytes(rng.choice([0, 5, 200])))()

    fields = {}
    for name, layout in layouts(kind).items():
        if not layout.is_in(version) or (layout.tag is not None and not (tags and rng.random() < 0.7)):
            continue
        if layout.is_nullable(version) and rng.random() < 0.2:
            fields[name] = None
        elif layout.is_list:
            fields[name] = [value(layout.kind) for _ in range(rng.choice([0, 1, 1, 2, 2]))]
        else:
            fields[name] = value(layout.kind)
    return kind(**fields)
