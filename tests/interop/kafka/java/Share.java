// Share BROKERS TOPIC: works in the share group of the topic's name until it gets the value "stop".
// A record's value is what to answer. "renew" is renewed once and then accepted.

import java.time.Duration;
import java.util.HashSet;
import java.util.List;
import java.util.Map;
import org.apache.kafka.clients.consumer.AcknowledgeType;
import org.apache.kafka.clients.consumer.KafkaShareConsumer;
import org.apache.kafka.common.serialization.StringDeserializer;

public class Share {
    public static void main(String[] args) {
        Map<String, Object> settings = Map.of(
            "bootstrap.servers", args[0], "group.id", args[1], "share.acknowledgement.mode", "explicit", "fetch.max.wait.ms", 100);
        var renewed = new HashSet<String>();
        try (var consumer = new KafkaShareConsumer<>(settings, new StringDeserializer(), new StringDeserializer())) {
            consumer.subscribe(List.of(args[1]));
            for (boolean stop = false; !stop; ) {
                for (var r : consumer.poll(Duration.ofMillis(200))) {
                    System.out.println(r.partition() + " " + r.value() + " " + r.deliveryCount().get());
                    stop |= r.value().equals("stop");
                    consumer.acknowledge(r, switch (r.value()) {
                        case "release" -> AcknowledgeType.RELEASE;
                        case "reject" -> AcknowledgeType.REJECT;
                        case "renew" -> renewed.add(r.partition() + " " + r.offset()) ? AcknowledgeType.RENEW : AcknowledgeType.ACCEPT;
                        default -> AcknowledgeType.ACCEPT;
                    });
                }
                consumer.commitSync().forEach((partition, error) -> error.ifPresent(System.out::println));
            }
        }
    }
}
