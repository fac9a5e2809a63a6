// Skidway from Go, with generated stubs and the address of any one broker.
//
//	buf generate && go build
//	./example 127.0.0.1:7400 produce TOPIC KEY VALUE
//	./example 127.0.0.1:7400 fetch TOPIC PARTITION
//	./example 127.0.0.1:7400 consume TOPIC GROUP
//	./example 127.0.0.1:7400 work TOPIC QUEUE
package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"os"
	"os/signal"
	"strconv"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"

	pb "example/gen/skidway/v1"
)

func main() {
	log.SetFlags(0)
	if err := run(os.Args[1:]); err != nil {
		log.Fatal(err)
	}
}

func run(args []string) error {
	usage := errors.New("usage: example ADDRESS produce TOPIC KEY VALUE | fetch TOPIC PARTITION | consume TOPIC GROUP" +
		" | work TOPIC QUEUE")
	if len(args) < 4 {
		return usage
	}
	conn, err := grpc.NewClient(args[0], grpc.WithTransportCredentials(insecure.NewCredentials()))
	if err != nil {
		return err
	}
	defer conn.Close()
	switch {
	case args[1] == "produce" && len(args) == 5:
		return produce(pb.NewBrokerServiceClient(conn), args[2], args[3], args[4])
	case args[1] == "fetch":
		partition, err := strconv.ParseInt(args[3], 10, 32)
		if err != nil {
			return usage
		}
		return fetch(pb.NewBrokerServiceClient(conn), args[2], int32(partition))
	case args[1] == "consume":
		return consume(pb.NewGroupServiceClient(conn), args[2], args[3])
	case args[1] == "work":
		return work(pb.NewQueueServiceClient(conn), args[2], args[3])
	}
	return usage
}

func produce(broker pb.BrokerServiceClient, topic, key, value string) error {
	ctx, cancel := context.WithTimeout(context.Background(), 30*time.Second)
	defer cancel()
	record := &pb.NewRecord{Key: []byte(key), Value: []byte(value)}
	reply, err := broker.Produce(ctx, &pb.ProduceRequest{Topic: topic, Records: []*pb.NewRecord{record}})
	if err != nil {
		return err
	}
	// With several records, check each result's Error: some partitions can fail alone.
	fmt.Println(reply.Results[0].GetPartition(), reply.Results[0].GetOffset())
	return nil
}

// fetch prints a partition from offset 0 to its end.
func fetch(broker pb.BrokerServiceClient, topic string, partition int32) error {
	for offset := int64(0); ; {
		ctx, cancel := context.WithTimeout(context.Background(), 30*time.Second)
		reply, err := broker.Fetch(ctx, &pb.FetchRequest{Topic: topic, Partition: partition, Offset: offset})
		cancel()
		if err != nil {
			return err
		}
		process(partition, reply.Records)
		if offset = reply.NextOffset; offset >= reply.HighWatermark {
			return nil
		}
	}
}

// consume reads as a member of a group until Ctrl-C. It commits by itself; without ManualCommit, the ack would.
func consume(groups pb.GroupServiceClient, topic, group string) error {
	stream, err := groups.Subscribe(context.Background())
	if err != nil {
		return err
	}
	// Send's errors go unchecked because Recv reports them, with the broker's reason.
	subscription := &pb.Subscription{Group: group, Topics: []string{topic}, ManualCommit: true, ClientName: "go-example"}
	_ = stream.Send(&pb.SubscribeRequest{Kind: &pb.SubscribeRequest_Subscription{Subscription: subscription}})

	replies, ended := make(chan *pb.SubscribeResponse), make(chan error)
	go func() {
		for {
			reply, err := stream.Recv()
			if err != nil {
				ended <- err
				return
			}
			replies <- reply
		}
	}()

	interrupt, stopping := make(chan os.Signal, 1), false
	signal.Notify(interrupt, os.Interrupt)
	for {
		select {
		case <-interrupt:
			stopping = true
			_ = stream.CloseSend() // The broker leaves the group and ends the stream.
		case err := <-ended:
			if err == io.EOF {
				return nil
			}
			return err
		case reply := <-replies:
			if stopping {
				continue
			}
			if delivery := reply.GetDelivery(); delivery != nil {
				process(delivery.Partition, delivery.Records)
				if _, err := groups.Commit(stream.Context(), delivery.Commit); err != nil {
					return err
				}
			}
			_ = stream.Send(&pb.SubscribeRequest{Kind: &pb.SubscribeRequest_Ack{Ack: reply.Sequence}})
		}
	}
}

func process(partition int32, records []*pb.Record) {
	for _, record := range records {
		fmt.Printf("%d %d %q\n", partition, record.Offset, record.Value)
	}
}
