// Skidway from Node, with the .proto files and the address of any one broker.
//
//   npm install
//   node example.js 127.0.0.1:7400 produce TOPIC KEY VALUE
//   node example.js 127.0.0.1:7400 fetch TOPIC PARTITION
//   node example.js 127.0.0.1:7400 consume TOPIC GROUP
//   node example.js 127.0.0.1:7400 commit TOPIC GROUP PARTITION OFFSET
import { fileURLToPath } from "node:url";
import grpc from "@grpc/grpc-js";
import { loadSync } from "@grpc/proto-loader";

const definitions = loadSync(["skidway/v1/broker.proto", "skidway/v1/group.proto"], {
  includeDirs: [fileURLToPath(new URL("../../protos", import.meta.url))],
  longs: Number, // Exact up to 2^53, which is enough for offsets and times.
  defaults: true,
});
const { BrokerService, GroupService } = grpc.loadPackageDefinition(definitions).skidway.v1;

function call(client, method, request) {
  return new Promise((resolve, reject) =>
    client[method](request, { deadline: Date.now() + 30_000 }, (error, reply) => (error ? reject(error) : resolve(reply))),
  );
}

function print(partition, records) {
  for (const { offset, value } of records) console.log(`${partition} ${offset} ${JSON.stringify(value?.toString() ?? null)}`);
}

const commands = {
  async produce({ broker }, topic, key, value) {
    const records = [{ key: Buffer.from(key), value: Buffer.from(value) }];
    const { results } = await call(broker, "produce", { topic, records });
    // With several records, check each result's error: some partitions can fail alone.
    console.log(`${results[0].partition} ${results[0].offset}`);
  },

  // Prints a partition from offset 0 to its end.
  async fetch({ broker }, topic, partition) {
    let reply = { nextOffset: 0 };
    do {
      reply = await call(broker, "fetch", { topic, partition: Number(partition), offset: reply.nextOffset });
      print(partition, reply.records);
    } while (reply.nextOffset < reply.highWatermark);
  },

  // Reads as a member of a group until Ctrl-C. Each ack commits the records of its reply.
  async consume({ groups }, topic, group) {
    const stream = groups.subscribe();
    stream.write({ subscription: { group, topics: [topic], clientName: "node-example" } });
    // The broker then leaves the group and ends the stream. If processing awaits anything, let it finish first.
    process.once("SIGINT", () => stream.end());
    for await (const { sequence, delivery } of stream) {
      if (stream.writableEnded) continue;
      if (delivery) print(delivery.partition, delivery.records);
      stream.write({ ack: sequence });
    }
  },

  // Sets where a group without members reads next.
  async commit({ groups }, topic, group, partition, offset) {
    await call(groups, "commit", { group, offsets: [{ topic, partition: Number(partition), offset: Number(offset) }] });
  },
};

const [address, name, ...args] = process.argv.slice(2);
if (!Object.hasOwn(commands, name) || args.length !== commands[name].length - 1) {
  console.error("usage: node example.js ADDRESS COMMAND ARGUMENTS, as listed at the top of example.js");
  process.exit(2);
}
const credentials = grpc.credentials.createInsecure();
const clients = { broker: new BrokerService(address, credentials), groups: new GroupService(address, credentials) };
try {
  await commands[name](clients, ...args);
} catch (error) {
  console.error(error.message);
  process.exitCode = 1;
}
