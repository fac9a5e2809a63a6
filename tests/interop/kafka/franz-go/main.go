// copy BROKERS FROM TO COUNT [PROTOCOL]: see test_other_clients.py.
package main

import (
	"context"
	"log"
	"os"
	"strconv"
	"strings"
	"time"

	"github.com/twmb/franz-go/pkg/kgo"
)

var codecs = []kgo.CompressionCodec{
	kgo.NoCompression(), kgo.GzipCompression(), kgo.SnappyCompression(), kgo.Lz4Compression(), kgo.ZstdCompression(),
}

func check(err error) {
	if err != nil {
		log.Fatal(err)
	}
}

func connect(options ...kgo.Opt) *kgo.Client {
	client, err := kgo.NewClient(append(options, kgo.SeedBrokers(strings.Split(os.Args[1], ",")...))...)
	check(err)
	return client
}

func main() {
	if len(os.Args) <= 4 {
		transact(os.Args[2], len(os.Args) == 4)
		return
	}
	from, to := os.Args[2], os.Args[3]
	left, err := strconv.Atoi(os.Args[4])
	check(err)

	var producers []*kgo.Client
	for _, codec := range codecs {
		producers = append(producers, connect(kgo.ProducerBatchCompression(codec), kgo.RecordPartitioner(kgo.ManualPartitioner())))
	}
	options := []kgo.Opt{
		kgo.ConsumerGroup(from), kgo.ConsumeTopics(from), kgo.DisableAutoCommit(), kgo.FetchMaxWait(100 * time.Millisecond),
	}
	if len(os.Args) > 5 && os.Args[5] == "consumer" {
		options = append(options, kgo.ServerSideBalancer())
	}
	consumer := connect(options...)
	defer consumer.Close()
	ctx := context.Background()
	for left > 0 {
		fetches := consumer.PollFetches(ctx)
		check(fetches.Err())
		fetches.EachPartition(func(p kgo.FetchTopicPartition) {
			var copies []*kgo.Record
			for _, r := range p.Records {
				copies = append(copies, &kgo.Record{
					Topic: to, Partition: r.Partition, Key: r.Key, Value: r.Value, Headers: r.Headers, Timestamp: r.Timestamp,
				})
			}
			check(producers[p.Partition].ProduceSync(ctx, copies...).FirstErr())
			left -= len(copies)
		})
		check(consumer.CommitUncommittedOffsets(ctx))
	}
}
