"""Records Apache Kafka's answers to the script: python -m tests.interop.kafka.record [PART]..."""

import json
import sys
import tempfile

from tests.integration.kafka import script
from tests.interop.kafka.apache import ApacheKafka

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory, ApacheKafka(directory, settings=script.KAFKA_SETTINGS) as kafka:
        for part in sys.argv[1:] or script.PARTS:
            answers = script.run(kafka.kafka_address, [part])
            lines = ",\n".join(f"  {json.dumps(name)}: {json.dumps(answer)}" for name, answer in answers.items())
            script.answers_file(part).write_text(f"{{\n{lines}\n}}\n")
