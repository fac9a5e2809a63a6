// Transact BROKERS NAME: see test_transactions.py.

import java.time.Duration;
import java.util.List;
import java.util.Map;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.clients.consumer.OffsetAndMetadata;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.errors.ProducerFencedException;
import org.apache.kafka.common.serialization.StringDeserializer;
import org.apache.kafka.common.serialization.StringSerializer;

public class Transact {
    static String brokers, name;
    static KafkaConsumer<String, String> member;

    public static void main(String[] args) throws Exception {
        brokers = args[0];
        name = args[1];
        member = consumer();
        member.subscribe(List.of(name));
        while (member.poll(Duration.ofMillis(100)).isEmpty()) {}

        var first = producer();
        write(first, "committed", 1).commitTransaction();
        write(first, "aborted", 2).abortTransaction();
        write(first, "fenced", 3);
        var second = producer();
        try {
            first.commitTransaction();
        } catch (ProducerFencedException error) {
            System.out.println("was fenced");
        }
        write(second, "last", 1).commitTransaction();

        try (first; second; var reader = consumer()) {
            reader.assign(List.of(new TopicPartition(name + "-out", 0)));
            for (var value = ""; !value.equals("last"); ) {
                for (var record : reader.poll(Duration.ofMillis(100))) System.out.println(value = record.value());
            }
        }
        member.close();
    }

    static KafkaProducer<String, String> write(KafkaProducer<String, String> producer, String value, long offset) throws Exception {
        producer.beginTransaction();
        producer.send(new ProducerRecord<>(name + "-out", value)).get();
        producer.sendOffsetsToTransaction(Map.of(new TopicPartition(name, 0), new OffsetAndMetadata(offset)), member.groupMetadata());
        return producer;
    }

    static KafkaProducer<String, String> producer() {
        Map<String, Object> settings = Map.of("bootstrap.servers", brokers, "transactional.id", name);
        var producer = new KafkaProducer<>(settings, new StringSerializer(), new StringSerializer());
        producer.initTransactions();
        return producer;
    }

    static KafkaConsumer<String, String> consumer() {
        Map<String, Object> settings = Map.of(
            "bootstrap.servers", brokers, "group.id", name, "group.protocol", "consumer", "auto.offset.reset", "earliest",
            "enable.auto.commit", false, "isolation.level", "read_committed");
        return new KafkaConsumer<>(settings, new StringDeserializer(), new StringDeserializer());
    }
}
