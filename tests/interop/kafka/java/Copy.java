// Copy BROKERS FROM TO COUNT [PROTOCOL]: see test_other_clients.py.

import java.time.Duration;
import java.util.ArrayList;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.concurrent.Future;
import java.util.regex.Pattern;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.clients.consumer.SubscriptionPattern;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.common.serialization.ByteArrayDeserializer;
import org.apache.kafka.common.serialization.ByteArraySerializer;

public class Copy {
    static String brokers;

    public static void main(String[] args) throws Exception {
        brokers = args[0];
        var producers = List.of("none", "gzip", "snappy", "lz4", "zstd").stream()
            .map(codec -> producer("compression.type", codec)).toList();
        try (var consumer = consumer(args[1], args.length > 4 ? args[4] : "classic")) {
            for (int left = Integer.parseInt(args[3]); left > 0; ) {
                var sent = new ArrayList<Future<?>>();
                for (var r : consumer.poll(Duration.ofSeconds(1))) {
                    var copy = new ProducerRecord<>(args[2], r.partition(), r.timestamp(), r.key(), r.value(), r.headers());
                    sent.add(producers.get(r.partition()).send(copy));
                }
                for (var receipt : sent) receipt.get();
                consumer.commitSync();
                left -= sent.size();
            }
        }
        producers.forEach(KafkaProducer::close);
    }

    static KafkaProducer<byte[], byte[]> producer(String setting, String value) {
        Map<String, Object> settings = Map.of("bootstrap.servers", brokers, setting, value);
        return new KafkaProducer<>(settings, new ByteArraySerializer(), new ByteArraySerializer());
    }

    static KafkaConsumer<byte[], byte[]> consumer(String topic, String protocol) {
        var settings = new HashMap<String, Object>(Map.of("bootstrap.servers", brokers, "group.id", topic));
        settings.putAll(Map.of("group.protocol", protocol, "auto.offset.reset", "earliest", "enable.auto.commit", false));
        var consumer = new KafkaConsumer<>(settings, new ByteArrayDeserializer(), new ByteArrayDeserializer());
        if (protocol.equals("consumer")) consumer.subscribe(new SubscriptionPattern(Pattern.quote(topic)));
        else consumer.subscribe(List.of(topic));
        return consumer;
    }
}
