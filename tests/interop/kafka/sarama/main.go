// sarama BROKERS RELEASE NAME: creates a topic, writes to it, reads it in a group, and deletes both.
// Before 1.46 Sarama never asks a broker for its versions: it sends those of the Kafka RELEASE that it is set to.
// go.mod names a current Sarama, and old.mod one of those.
package main

import (
	"context"
	"fmt"
	"os"
	"strings"

	"github.com/IBM/sarama"
)

type reader struct {
	values []string
	stop   func()
}

func (*reader) Setup(sarama.ConsumerGroupSession) error   { return nil }
func (*reader) Cleanup(sarama.ConsumerGroupSession) error { return nil }

func (r *reader) ConsumeClaim(session sarama.ConsumerGroupSession, claim sarama.ConsumerGroupClaim) error {
	for message := range claim.Messages() {
		session.MarkMessage(message, "")
		if r.values = append(r.values, string(message.Value)); len(r.values) == 3 {
			session.Commit()
			r.stop()
		}
	}
	return nil
}

func check(err error) {
	if err != nil {
		panic(err)
	}
}

func must[T any](value T, err error) T {
	check(err)
	return value
}

func main() {
	brokers, name := strings.Split(os.Args[1], ","), os.Args[3]
	config := sarama.NewConfig()
	if config.Version = sarama.MaxVersion; os.Args[2] != "newest" {
		config.Version = must(sarama.ParseKafkaVersion(os.Args[2]))
	}
	config.Producer.Idempotent, config.Producer.RequiredAcks, config.Net.MaxOpenRequests = true, sarama.WaitForAll, 1
	config.Producer.Return.Successes = true
	config.Consumer.Offsets.Initial = sarama.OffsetOldest

	admin, retention := must(sarama.NewClusterAdmin(brokers, config)), "5000000"
	settings := map[string]*string{"retention.ms": &retention}
	check(admin.CreateTopic(name, &sarama.TopicDetail{NumPartitions: 1, ReplicationFactor: 3, ConfigEntries: settings}, false))
	producer := must(sarama.NewSyncProducer(brokers, config))
	for _, value := range []string{"a", "b", "c"} {
		_, _, err := producer.SendMessage(&sarama.ProducerMessage{Topic: name, Value: sarama.StringEncoder(value)})
		check(err)
	}

	group := must(sarama.NewConsumerGroup(brokers, name, config))
	running, stop := context.WithCancel(context.Background())
	read := &reader{stop: stop}
	check(group.Consume(running, []string{name}, read))
	check(group.Close())

	commit := must(admin.ListConsumerGroupOffsets(name, map[string][]int32{name: {0}})).GetBlock(name, 0)
	must(admin.DescribeConsumerGroups([]string{name}))
	must(admin.ListConsumerGroups())
	stored := *must(admin.ListTopics())[name].ConfigEntries["retention.ms"]
	check(admin.CreatePartitions(name, 2, nil, false))
	check(admin.DeleteConsumerGroup(name))
	check(admin.DeleteTopic(name))
	fmt.Printf("read %s, committed %d, retention.ms=%s\n", strings.Join(read.values, " "), commit.Offset, stored)
}
