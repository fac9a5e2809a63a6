// WordCount SETTING=VALUE...: see streams.py.

import java.time.Duration;
import java.util.List;
import java.util.Properties;
import org.apache.kafka.common.serialization.Serdes;
import org.apache.kafka.streams.KafkaStreams;
import org.apache.kafka.streams.StreamsBuilder;
import org.apache.kafka.streams.kstream.TimeWindows;

public class WordCount {
    public static void main(String[] args) {
        var settings = new Properties();
        settings.put("default.key.serde", Serdes.StringSerde.class);
        settings.put("default.value.serde", Serdes.StringSerde.class);
        for (var pair : args) settings.put(pair.split("=", 2)[0], pair.split("=", 2)[1]);
        var name = settings.getProperty("application.id");

        var builder = new StreamsBuilder();
        var words = builder.<String, String>stream(name)
            .flatMapValues(line -> List.of(line.split(" ")))
            .groupBy((key, word) -> word);
        words.count().toStream().mapValues(String::valueOf).to(name + "-counts");
        words.windowedBy(TimeWindows.ofSizeWithNoGrace(Duration.ofDays(1))).count();

        var streams = new KafkaStreams(builder.build(), settings);
        // Not from a state listener: close() returns before Streams calls it, and the JVM may exit in between.
        Runtime.getRuntime().addShutdownHook(new Thread(() -> {
            streams.close();
            System.out.println(streams.state());
        }));
        streams.start();
    }
}
