// copy.js BROKERS FROM TO COUNT: see test_other_clients.py.
const { Kafka, CompressionTypes, Partitioners, logLevel } = require('kafkajs')

const [brokers, from, to, count] = process.argv.slice(2)
const kafka = new Kafka({ brokers: brokers.split(','), logLevel: logLevel.WARN, connectionTimeout: 10000 })
const createPartitioner = Partitioners.DefaultPartitioner

async function copy() {
  const producer = kafka.producer({ idempotent: true, createPartitioner })
  const consumer = kafka.consumer({ groupId: from, maxWaitTimeInMs: 100 })
  await Promise.all([producer.connect(), consumer.connect()])
  await consumer.subscribe({ topic: from, fromBeginning: true })
  let left = Number(count)
  await new Promise((resolve, reject) => {
    consumer.on(consumer.events.CRASH, event => reject(event.payload.error))
    const eachBatch = async ({ batch: { partition, messages } }) => {
      const copies = messages.map(({ key, value, headers, timestamp }) => ({ partition, key, value, headers, timestamp }))
      const compression = partition === 1 ? CompressionTypes.GZIP : CompressionTypes.None
      await producer.send({ topic: to, messages: copies, compression })
      await consumer.commitOffsets([{ topic: from, partition, offset: String(Number(messages.at(-1).offset) + 1) }])
      if ((left -= messages.length) <= 0) resolve()
    }
    consumer.run({ autoCommit: false, eachBatch }).catch(reject)
  })
  await Promise.all([consumer.disconnect(), producer.disconnect()])
}

async function transact() {
  console.error = console.log // The broker's error is only logged.
  const producer = kafka.producer({ transactionalId: 't', createPartitioner })
  await producer.connect().then(() => producer.transaction()).catch(error => console.log(error.message))
  await producer.disconnect()
}

;(from ? copy() : transact()).catch(error => {
  console.error(error)
  process.exit(1)
})
