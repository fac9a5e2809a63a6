// copy BROKERS NAME [v1]: see test_transactions.py.
package main

import (
	"context"
	"errors"
	"fmt"
	"log"
	"os"
	"strings"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kversion"
)

func transact(name string, v1 bool) {
	ctx, out := context.Background(), name+"-out"
	reading := []kgo.Opt{kgo.FetchIsolationLevel(kgo.ReadCommitted()), kgo.FetchMaxWait(100 * time.Millisecond)}
	writing := []kgo.Opt{kgo.TransactionalID(name), kgo.DefaultProduceTopic(out)}
	if v1 {
		writing = append(writing, kgo.MaxVersions(kversion.V3_6_0()))
	}
	write := func(client *kgo.Client, value string) {
		check(client.ProduceSync(ctx, kgo.StringRecord(value)).FirstErr())
	}

	member := []kgo.Opt{kgo.SeedBrokers(strings.Split(os.Args[1], ",")...), kgo.ConsumerGroup(name), kgo.ConsumeTopics(name)}
	first, err := kgo.NewGroupTransactSession(append(append(member, reading...), writing...)...)
	check(err)
	defer first.Close()
	check(first.PollFetches(ctx).Err())
	for _, value := range []string{"committed", "aborted"} {
		check(first.Begin())
		write(first.Client(), value)
		committed, err := first.End(ctx, value == "committed")
		check(err)
		if committed != (value == "committed") {
			log.Fatal("the wrong outcome for ", value)
		}
	}

	check(first.Begin())
	write(first.Client(), "fenced")
	second := connect(writing...)
	check(second.BeginTransaction())
	if err := first.Client().EndTransaction(ctx, kgo.TryCommit); errors.Is(err, kerr.ProducerFenced) {
		fmt.Println("was fenced")
	}
	write(second, "last")
	check(second.EndTransaction(ctx, kgo.TryCommit))

	reader := connect(append(reading, kgo.ConsumeTopics(out))...)
	for value := ""; value != "last"; {
		fetches := reader.PollFetches(ctx)
		check(fetches.Err())
		for _, record := range fetches.Records() {
			value = string(record.Value)
			fmt.Println(value)
		}
	}
}
