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

// copy.js BROKERS NAME: see test_transactions.py.
async function transact(name) {
  const start = async () => {
    const producer = kafka.producer({ transactionalId: name, createPartitioner })
    await producer.connect()
    return producer
  }
  const write = async (producer, value, offset) => {
    const transaction = await producer.transaction()
    await transaction.send({ topic: `${name}-out`, messages: [{ value }] })
    await transaction.sendOffsets({ consumerGroupId: name, topics: [{ topic: name, partitions: [{ partition: 0, offset }] }] })
    return transaction
  }
  const [first, second] = [await start(), await start()]
  await (await write(first, 'committed', '1')).commit()
  await (await write(first, 'aborted', '2')).abort()
  const fenced = await write(first, 'fenced', '3')
  const last = await write(second, 'last', '1')
  await fenced.commit().catch(error => console.log(/epoch|fenced/i.test(error.message) ? 'was fenced' : error))
  await last.commit()

  const reader = kafka.consumer({ groupId: `${name}-reader`, maxWaitTimeInMs: 100 })
  await reader.subscribe({ topic: `${name}-out`, fromBeginning: true })
  await new Promise((resolve, reject) => {
    const eachMessage = async ({ message }) => {
      console.log(String(message.value))
      if (String(message.value) === 'last') resolve()
    }
    reader.run({ eachMessage }).catch(reject)
  })
  await Promise.all([first, second, reader].map(client => client.disconnect()))
}

;(to ? copy() : transact(from)).catch(error => {
  console.error(error)
  process.exit(1)
})
