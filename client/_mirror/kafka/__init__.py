"""Apache Kafka as the source of a mirror.

Kafka's client libraries hand out single records. A mirror needs the batches as they are stored, so this speaks the few
requests that it needs itself: `connection` carries them, `login` does SASL, and `source` asks.
"""
