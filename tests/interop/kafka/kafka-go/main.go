// kafka-go BROKERS NAME: creates a topic, writes a record with each codec, reads them in a group, and alters the topic.
package main

import (
	"context"
	"fmt"
	"os"
	"strings"
	"time"

	"github.com/segmentio/kafka-go"
)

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
	ctx, brokers, name := context.Background(), strings.Split(os.Args[1], ","), os.Args[2]
	admin := &kafka.Client{Addr: kafka.TCP(brokers...)}
	topics := []kafka.TopicConfig{{Topic: name, NumPartitions: 1, ReplicationFactor: 3}}
	check(must(admin.CreateTopics(ctx, &kafka.CreateTopicsRequest{Topics: topics})).Errors[name])

	codecs := []kafka.Compression{0, kafka.Gzip, kafka.Snappy, kafka.Lz4, kafka.Zstd}
	for _, codec := range codecs {
		writer := &kafka.Writer{Addr: admin.Addr, Topic: name, Compression: codec, RequiredAcks: kafka.RequireAll, BatchSize: 1}
		headers := []kafka.Header{{Key: "h", Value: []byte("1")}}
		check(writer.WriteMessages(ctx, kafka.Message{Key: []byte("k"), Value: []byte(codec.String()), Headers: headers}))
		check(writer.Close())
	}

	reader := kafka.NewReader(kafka.ReaderConfig{Brokers: brokers, Topic: name, GroupID: name, MaxWait: time.Second})
	for range codecs {
		message := must(reader.FetchMessage(ctx))
		fmt.Printf("%d %s %s %s\n", message.Offset, message.Key, message.Value, message.Headers[0].Value)
		check(reader.CommitMessages(ctx, message))
	}
	group := must(admin.DescribeGroups(ctx, &kafka.DescribeGroupsRequest{GroupIDs: []string{name}})).Groups[0]
	fmt.Println(group.GroupState, group.Members[0].MemberAssignments.Topics[0].Partitions)
	check(reader.Close())

	leader := must(kafka.DialLeader(ctx, "tcp", brokers[0], name, 0))
	fmt.Println(must(leader.ReadFirstOffset()), must(leader.ReadLastOffset()))
	setting := []kafka.IncrementalAlterConfigsRequestConfig{{Name: "retention.ms", Value: "5000000"}}
	resources := []kafka.IncrementalAlterConfigsRequestResource{
		{ResourceType: kafka.ResourceTypeTopic, ResourceName: name, Configs: setting},
	}
	check(must(admin.IncrementalAlterConfigs(ctx, &kafka.IncrementalAlterConfigsRequest{Resources: resources})).Resources[0].Error)
}
