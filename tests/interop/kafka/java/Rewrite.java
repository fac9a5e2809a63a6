// Rewrite FILE: each line is NAME VERSION HEX. Reads it with Kafka's own codec, and prints what that writes for it.

import java.nio.ByteBuffer;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.HexFormat;
import org.apache.kafka.common.protocol.ByteBufferAccessor;
import org.apache.kafka.common.protocol.Message;
import org.apache.kafka.common.protocol.ObjectSerializationCache;

public class Rewrite {
    public static void main(String[] args) throws Exception {
        for (var line : Files.readAllLines(Path.of(args[0]))) {
            var parts = line.split(" ", 3);
            var kind = Class.forName("org.apache.kafka.common.message." + parts[0] + "Data");
            var message = (Message) kind.getConstructor().newInstance();
            var version = Short.parseShort(parts[1]);
            if (version < message.lowestSupportedVersion()) {
                System.out.println("dropped");
                continue;
            }
            message.read(new ByteBufferAccessor(ByteBuffer.wrap(HexFormat.of().parseHex(parts[2]))), version);
            var cache = new ObjectSerializationCache();
            var written = ByteBuffer.allocate(message.size(cache, version));
            message.write(new ByteBufferAccessor(written), cache, version);
            System.out.println(HexFormat.of().formatHex(written.array()));
        }
    }
}
