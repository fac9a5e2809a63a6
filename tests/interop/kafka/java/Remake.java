// Remake BROKERS TOPIC: one producer writes to a topic of 4 partitions, and to one of 2 that replaces it.

import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import java.util.TreeSet;
import java.util.concurrent.Future;
import org.apache.kafka.clients.admin.Admin;
import org.apache.kafka.clients.admin.NewTopic;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.clients.producer.RecordMetadata;
import org.apache.kafka.common.serialization.StringSerializer;

public class Remake {
    public static void main(String[] args) throws Exception {
        var topic = args[1];
        Map<String, Object> settings = Map.of("bootstrap.servers", args[0], "metadata.max.age.ms", 200);
        try (var admin = Admin.create(settings);
             var producer = new KafkaProducer<>(settings, new StringSerializer(), new StringSerializer())) {
            send(producer, topic, "old");
            admin.deleteTopics(List.of(topic)).all().get();
            admin.createTopics(List.of(new NewTopic(topic, 2, (short) 3))).all().get();
            while (producer.partitionsFor(topic).size() != 2) Thread.sleep(20);
            send(producer, topic, "new");
        }
    }

    static void send(KafkaProducer<String, String> producer, String topic, String prefix) throws Exception {
        var sent = new ArrayList<Future<RecordMetadata>>();
        for (int n = 10; n < 40; n++) sent.add(producer.send(new ProducerRecord<>(topic, prefix + n, prefix + n)));
        var partitions = new TreeSet<Integer>();
        for (var receipt : sent) partitions.add(receipt.get().partition());
        System.out.println(partitions);
    }
}
