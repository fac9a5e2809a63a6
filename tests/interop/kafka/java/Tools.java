// Runs Kafka's command-line tools in one JVM: see tools.py. Each line in is a JSON list of a class and its arguments,
// and each line out is a JSON list of that tool's exit status, stdout and stderr.

import com.fasterxml.jackson.databind.ObjectMapper;
import java.io.BufferedReader;
import java.io.ByteArrayOutputStream;
import java.io.InputStreamReader;
import java.io.PrintStream;
import java.lang.reflect.InvocationTargetException;
import java.util.Arrays;
import java.util.List;
import org.apache.kafka.common.utils.internals.Exit;

public class Tools {
    static class Exited extends Error {}

    static Integer status;

    public static void main(String[] args) throws Exception {
        var json = new ObjectMapper();
        var replies = System.out;
        var out = new ByteArrayOutputStream();
        var err = new ByteArrayOutputStream();
        System.setOut(new PrintStream(out, true));
        System.setErr(new PrintStream(err, true));
        Exit.setExitProcedure((code, message) -> {
            if (status == null) status = code; // A tool may catch Exited, and exit again.
            throw new Exited();
        });
        var requests = new BufferedReader(new InputStreamReader(System.in));
        for (String line; (line = requests.readLine()) != null; ) {
            status = null;
            out.reset();
            err.reset();
            run(json.readValue(line, String[].class));
            replies.println(json.writeValueAsString(List.of(status == null ? 0 : status, out.toString(), err.toString())));
        }
    }

    static void run(String[] command) throws ReflectiveOperationException {
        Object arguments = Arrays.copyOfRange(command, 1, command.length);
        try {
            Class.forName(command[0]).getMethod("main", String[].class).invoke(null, arguments);
        } catch (InvocationTargetException thrown) {
            if (status == null) {
                status = 1;
                thrown.getCause().printStackTrace();
            }
        }
    }
}
